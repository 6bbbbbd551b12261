import pytest
from profd_example_plugin import CsvExporter, acme

from profd.plugins.testing import check_converter, check_exporter
from profd.trace import Kind


def test_short_spans_are_left_out(tmp_path):
    [file] = check_exporter(CsvExporter, tmp_path, min_us=280)
    text = file.read_text(encoding="utf-8")
    assert "aten::linear" in text
    assert "aten::addmm" not in text


def test_dma_counts_at_half_the_rate():
    trace = check_converter(acme, ["conv", "dma in"], mhz=1000)
    lengths = {span.name: span.args["duration"] for span in trace.spans(Kind.DELEGATE)}
    assert lengths == pytest.approx({"conv": 0.1, "dma in": 0.2})
