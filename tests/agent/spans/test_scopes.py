import os
import shutil
import sys
from collections import Counter

import pytest

from profd import agent
from profd.model import ScopeSwitch, State
from tests.support.perfetto import assert_loads_cleanly
from tests.support.site import JOBS, inside, named

ODD_NAMES = ['say "hi"', "back\\slash", "two\nlines", "bell\a\x1b[31m", "注意力", "profd#0"]


@pytest.fixture(scope="module")
def job(shared_site):
    """Run from a folder whose name is not UTF-8, which --stacks puts in the trace."""
    folder = shutil.copytree(JOBS, shared_site.root / os.fsdecode(b'caf\xe9 "jobs"'))
    started = shared_site.start([sys.executable, folder / "scopes.py", "annotated"])
    started.expect("ready")
    yield started
    started.finish()


@pytest.mark.parametrize("flags", [{}, {"shapes": True}, {"stacks": True}])
def test_every_use_of_a_scope_is_one_span_of_its_kind(shared_site, job, flags):
    capture = shared_site.capture(job, active_iters=2, **flags)
    spans = shared_site.spans(capture)
    found = Counter((span["name"], span["cat"]) for span in spans)
    user = {"attention": 1, "stored": 1, "stacked": 1, "generator": 1, "held": 1, "update": 1}
    user |= {"coroutine": 2, "inner": 2}
    user |= {prefix + name: 1 for name in ODD_NAMES for prefix in ("", "own ")}
    function = {"attention.qkv": 1, "decorated": 3, "elsewhere": 1}
    expected = {(name, "user_annotation"): 2 * count for name, count in user.items()}
    expected |= {(name, "cpu_op"): 2 * count for name, count in function.items()}
    assert {key: found[key] for key in expected} == expected
    assert_loads_cleanly(shared_site.export(capture))


def test_metadata_reaches_the_trace_and_operators_nest_in_their_scope(shared_site, job):
    capture = shared_site.capture(job, active_iters=1)
    spans = shared_site.spans(capture)
    [attention], [qkv], [cumsum], [elsewhere] = (
        named(spans, name) for name in ("attention", "attention.qkv", "aten::cumsum", "elsewhere")
    )
    expected = {"layer": 3, "shape": [2, 4], "step": capture.targets[0].first_step}
    assert expected.items() <= attention["args"].items()
    assert inside(cumsum, qkv) and inside(qkv, attention)
    assert elsewhere["args"]["thread"] is True
    assert elsewhere["tid"] != attention["tid"]


def test_a_filter_and_a_kind_select_named_scopes(shared_site, job):
    ours = {"attention", "attention.qkv", "stored", "elsewhere", "update"}

    def recorded(**options):
        return ours & set(shared_site.counts(shared_site.capture(job, active_iters=1, **options)))

    assert recorded(scope_filters=("att*", "update")) == {"attention", "attention.qkv", "update"}
    assert recorded(scopes=("user",)) == {"attention", "stored", "update"}
    assert recorded(scopes=("function",)) == {"attention.qkv", "elsewhere"}


def test_a_scope_is_switched_in_the_middle_of_a_capture(shared_site, job):
    listed = shared_site.json("scopes", "--pid", job.pid)["scopes"]
    assert {"pid": job.pid, "name": "decorated", "kind": "function", "enabled": True} in listed
    assert "\x1b" not in shared_site.profctl("scopes", "--pid", job.pid).stdout

    capture = shared_site.trigger(job, until_stopped=True)
    shared_site.reach(capture, State.RECORDING, steps=1)
    [process] = shared_site.client.scopes(job.pid, [ScopeSwitch(pattern="stor*", enable=False)])
    assert [scope.name for scope in process.scopes if not scope.enabled] == ["stored"]
    switched = job.ask("step")
    while job.ask("step") < switched + 3:
        pass
    shared_site.client.stop(capture.id)
    calls = shared_site.counts(shared_site.result(capture))
    assert 1 <= calls["stored"] <= calls["attention"] - 2

    shared_site.profctl("scopes", "--pid", job.pid, "--enable", "stored")
    assert shared_site.counts(shared_site.capture(job, active_iters=1))["stored"] == 1


def test_captures_start_and_stop_safely_inside_scopes(site, guarded):
    job = site.job("scopes.long_scopes", env=guarded)
    for number in range(20):
        capture = site.capture(job, active_iters=1 + number % 4, inline_finish=number % 5 == 0)
        assert site.counts(capture)["aten::mse_loss"] == 1 + number % 4
    assert_loads_cleanly(site.export(site.capture(job, active_iters=10)))
    job.finish()


def test_modules_are_named_by_their_path(site):
    job = site.job("scopes.modules")
    spans = site.spans(site.capture(job, active_iters=2, modules=True))
    modules = [span for span in spans if span["cat"] == "nn_module"]
    paths = ["Net.encoder", "Net.encoder.0", "Net.encoder.1", "Net.head"]
    assert [span["name"] for span in modules] == paths * 2
    assert modules[1]["args"]["class"] == "Linear"
    assert inside(named(spans, "aten::addmm")[0], modules[1])
    assert "Net.head" not in site.counts(site.capture(job, active_iters=1))
    job.finish()


@pytest.mark.parametrize("what", [pytest.param("model", marks=pytest.mark.long), "step"])
def test_torch_compile_breaks_and_recompiles_as_it_does_with_no_agent(site, what):
    reference = site.job("scopes.compiled", what, agent=False, ready=False)
    job = site.job("scopes.compiled", what, fresh=True)
    reference.expect("ready")
    assert job.ask("report") == reference.ask("report")

    assert site.capture(job, active_iters=3, modules=True).targets[0].steps == 3
    capture = site.trigger(job, until=State.RECORDING, until_stopped=True, modules=True)
    for each in (job, reference):
        each.ask("resize")
        each.ask("step")
    site.client.stop(capture.id)
    site.result(capture)
    job.ask("step")
    assert job.ask("report") == reference.ask("report")
    for each in (job, reference):
        each.process.stdin.close()
        assert each.process.wait() == 0
    assert job.stderr.count("\n") == reference.stderr.count("\n")


def test_torchscript_compiles_record_function_during_a_capture(site):
    job = site.job("scopes.scripts", env={"PYTHONWARNINGS": "ignore"})
    site.trigger(job, until=State.RECORDING, until_stopped=True, modules=True)
    assert job.ask("script") == 2
    job.finish()


@pytest.mark.parametrize(
    ("arguments", "keywords", "error"),
    [
        ((None,), {}, TypeError),
        ((["x"],), {}, TypeError),
        ((print,), {}, TypeError),
        (("",), {}, ValueError),
        (("x", "backward"), {}, ValueError),
        (("x", None), {}, ValueError),
        (("x",), {"value": object()}, TypeError),
    ],
)
def test_a_bad_argument_raises_every_time(arguments, keywords, error):
    agent.scope("x")
    for _ in range(2):
        with pytest.raises(error):
            agent.scope(*arguments, **keywords)


def test_a_scope_lets_exceptions_and_generator_protocol_through():
    @agent.scope("echo")
    def echo():
        try:
            return (yield (yield "first"))
        except KeyError:
            yield "caught"

    with pytest.raises(KeyError), agent.scope("idle"):
        raise KeyError
    thrown, sent = echo(), echo()
    assert (next(thrown), thrown.throw(KeyError())) == ("first", "caught")
    assert (next(sent), sent.send("again")) == ("first", "again")
    with pytest.raises(StopIteration, match="result"):
        sent.send("result")
