"""A summary and a trace in a notebook, and in pandas."""

import subprocess
import sys
from html.parser import HTMLParser

import pytest

from profd.model import Invalid, ProfdError
from profd.model.summary import Summary
from profd.plugins.testing import sample_trace
from profd.trace import Kind, diff, summarize
from tests.support.report import HOSTILE
from tests.support.scenes import repeat


@pytest.fixture
def summary(tmp_path):
    scene = repeat(lambda s, _: s.run(HOSTILE, 30_000, "user_annotation").train())
    return scene.summarize_as_file(tmp_path)


def test_the_repr_is_one_short_line(summary):
    assert repr(summary).startswith("<Summary of 1 rank, 1 finding; host-code: ")
    assert len(repr(summary).splitlines()) == 1 and len(repr(summary)) < 200


def test_the_html_has_the_answer_and_names_stay_text(summary):
    parser, tags, texts = HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(summary._repr_html_())
    assert {HOSTILE, summary.verdict.headline, "aten::mm"} <= set(texts)
    assert "table" in tags and not tags & {"script", "img"}


def test_each_table_is_a_data_frame_with_columns_even_if_it_is_empty(summary):
    assert summary.to_pandas().set_index("name").loc["aten::mm", "self_us"] == 30_000
    steps = summary.to_pandas("steps")
    assert (list(steps["step"]), set(steps["phases.forward_ms"])) == (list(range(10)), {3.0})
    for table in ("ops", "findings", "lines", "hotspots", "shapes", "collectives", "ranks"):
        frame, empty = summary.to_pandas(table), Summary().to_pandas(table)
        assert (len(frame), list(frame)) == (len(getattr(summary, table)), list(empty))
    with pytest.raises(Invalid, match="Give ops, findings"):
        summary.to_pandas("verdict")


def test_spans_are_a_data_frame_that_agrees_with_the_summary():
    trace = sample_trace()
    spans = trace.to_pandas()
    assert list(spans["start_ns"]) == [span.start for span in trace.spans()]
    linear = spans[spans["name"] == "aten::linear"]
    [op] = (op for op in summarize(trace).ops if op.name == "aten::linear")
    assert linear["self_ns"].sum() / 1e3 == op.self_us
    assert (set(linear["rank"]), set(linear["step"])) == ({0, 1}, {0, 1})
    assert linear["args"].iloc[0]["layer"] == 1
    assert list(trace.to_pandas(Kind.STEP)["parent"].isna()) == [True] * 4
    assert list(trace.to_pandas(Kind.DEVICE)) == list(spans)


def test_text_in_the_place_of_a_trace_or_a_kind_is_refused():
    for call in (summarize, sample_trace().to_pandas, lambda text: diff(text, text)):
        with pytest.raises(Invalid, match=r"`load` gives one|Kind\.STEP"):
            call("step")


def test_pandas_is_needed_only_by_those_calls(monkeypatch):
    program = (
        "import sys; from profd.plugins.testing import sample_trace; from profd.trace import *\n"
        "summarize(sample_trace())._repr_html_(); assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    monkeypatch.setitem(sys.modules, "pandas", None)
    for call in (Summary().to_pandas, sample_trace().to_pandas):
        with pytest.raises(ProfdError, match="pip install pandas"):
            call()
