import csv
import re
import subprocess
import sys

import pytest

from profd.model import Invalid
from profd.plugins import Conversion, export, plan_exports
from profd.plugins.testing import check_converter, check_exporter, sample_trace
from profd.trace import summarize
from tests.support.sources import ROOT

EXAMPLE = ROOT / "examples/profd-example-plugin"


def test_the_example_package_works_as_soon_as_it_is_installed(site, source, out):
    with pytest.raises(Invalid, match="No exporter is named 'csv'"):
        plan_exports(["csv"], out, "x")
    install = ["pip", "install", "-q", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", *install, "--target", site, EXAMPLE], check=True)

    conversion = Conversion.parse(["npu=acme:mhz=500"])
    [result] = export(source, plan_exports(["csv:min_us=150"], out, "x"), conversion)
    assert (result.error, result.files) == ("", (out / "x.csv",))
    with result.files[0].open(newline="") as file:
        rows = list(csv.reader(file))
    assert rows.count(["1", "conv", "delegate", "200.0"]) == 2
    subprocess.run(
        [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", EXAMPLE], check=True
    )


def test_the_guides_plugins_conform(tmp_path):
    namespace = {}
    guide = (ROOT / "docs/exporting.md").read_text().partition("## Writing a plugin")[2]
    for code in re.findall(r"```python\n(.*?)```", guide, re.S):
        exec(code, namespace)
    namespace["test_plugins_conform"](tmp_path)


@pytest.mark.parametrize(
    ("export_method", "problem"),
    [
        (lambda self, trace, destination: None, "not a list"),
        (lambda self, trace, destination: [destination], "wrote set"),
        (lambda self, trace, destination: trace.events.start.fill(0) or [], "changed the trace"),
        (lambda self, trace, destination: [], "wrote nothing"),
        (lambda self, trace, destination: destination.touch() or [destination], "wrote nothing"),
    ],
)
def test_the_conformance_check_finds_a_faulty_exporter(tmp_path, export_method, problem):
    exporter = type("Faulty", (), {"__doc__": "Text.", "suffix": ".x", "export": export_method})
    with pytest.raises(AssertionError, match=problem):
        check_exporter(exporter, tmp_path)


def test_the_sample_has_stack_samples_and_memory_events():
    trace = sample_trace()
    assert [sample.site.line for sample in trace.samples[:3]] == [12, 14, 30]
    assert [rank.memory[0].peak_bytes for rank in summarize(trace).ranks] == [4096, 4096]


def test_the_conformance_check_finds_a_faulty_converter():
    def backwards(event_name, time):
        """Counts down."""
        return -time

    with pytest.raises(AssertionError, match="negative length"):
        check_converter(backwards)
