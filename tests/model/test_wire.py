"""The model, the .proto files and the agent's hand-written JSON say the same."""

import inspect
import json
import re
import socket
from pathlib import Path

import pytest
from google.protobuf import json_format

from profd import agent, model
from profd.agent._plan.request import Request, parse_request
from profd.daemon._agents.connection import encode
from profd.model import Options, wire
from profd.v1 import (
    capture_pb2,
    collectives_pb2,
    daemon_pb2,
    goodput_pb2,
    history_pb2,
    memory_pb2,
    postmortem_pb2,
    watch_pb2,
)
from profd.v1.agent_pb2 import AgentMessage, DaemonMessage

MODULES = (
    capture_pb2,
    collectives_pb2,
    daemon_pb2,
    goodput_pb2,
    history_pb2,
    memory_pb2,
    postmortem_pb2,
    watch_pb2,
)
MESSAGES = {name: value for module in MODULES for name, value in vars(module).items()}
MIRRORED = [name for name in model.__all__ if hasattr(MESSAGES.get(name), "SerializeToString")]
EVERYTHING = Options(
    **dict.fromkeys(("shapes", "stacks", "memory", "flops", "modules", "workers"), True),
    active_iters=2,
    wait=1,
    warmup=0,
    repeat=3,
    start_step=2**40,
    timeout_s=1.5,
    scopes=("user",),
    scope_filters=("注*",),
    activities=("cpu",),
    max_memory_bytes=2**33,
    inline_finish=True,
)


@pytest.mark.parametrize("name", MIRRORED)
def test_a_value_has_the_fields_of_its_message(name):
    assert set(getattr(model, name).__struct_fields__) == set(
        MESSAGES[name].DESCRIPTOR.fields_by_name
    )


@pytest.mark.parametrize("state", model.State)
def test_a_capture_survives_the_wire(state):
    artifact = model.Artifact(kind="spans", file="f", pid=0, size=0, sha256="")
    target = model.Target(rank=0, state=state, notes=("é",), artifacts=(artifact,))
    capture = model.Capture(
        id="a", state=state, options=EVERYTHING, targets=(target, model.Target())
    )
    assert wire.value(capture_pb2.Capture(**wire.fields(capture)), model.Capture) == capture


def request_for(**options):
    """The request that the agent makes of the daemon's message."""
    arm = {"capture_id": "a", "timeout_s": 9, "options": wire.fields(Options(**options))}
    return parse_request(json.loads(encode(DaemonMessage(arm=arm)))["arm"])


# For each option: a value, and the fields of the request that it changes. A new one needs a row.
EFFECTS = {
    "active_iters": (2, {"active": 2, "duration_ns": None}),
    "duration_s": (0.5, {"duration_ns": 500_000_000}),
    "until_stopped": (True, {"duration_ns": None}),
    "wait": (1, {"wait": 1}),
    "warmup": (4, {"warmup": 4, "warmup_chosen": True}),
    "repeat": (3, {"repeat": 3}),
    "start_step": (2**40, {"start_step": 2**40}),
    "timeout_s": (1.5, {}),  # the daemon turns it into the two timeouts of the Arm message
    "scopes": (("user",), {"scopes": ("user",)}),
    "scope_filters": (("注*",), {"scope_filters": ("注*",)}),
    "activities": (("cpu",), {"activities": ("cpu",)}),
    "recorder": ("ring", {"recorder": "ring"}),
    "last_steps": (3, {}),  # the daemon takes past steps from the shared memory by itself
    "last_s": (3.0, {}),
    "flops": (True, {"shapes": True}),
    "max_memory_bytes": (2**33, {"max_memory": 2**33}),
    **{
        flag: (True, {flag: True})
        for flag in ("shapes", "stacks", "memory", "modules", "workers", "inline_finish")
    },
}


@pytest.mark.parametrize("option", Options.__struct_fields__)
def test_the_agent_reads_every_option_that_the_daemon_writes(option):
    def fields(request):
        return {**request._asdict(), **request.plan._asdict(), "plan": None}

    value, expected = EFFECTS[option]
    default, given = fields(request_for()), fields(request_for(**{option: value}))
    assert {name: value for name, value in given.items() if value != default[name]} == expected


def test_the_agent_reads_both_timeouts_and_tells_no_warm_up_from_the_default():
    request = parse_request({"capture_id": "a", "timeout_s": 9, "first_step_timeout_s": 8})
    assert (request.timeout_s, request.first_step_timeout_s) == (9, 8)
    assert request_for(warmup=0).warmup_chosen


@pytest.mark.parametrize("field", Request._fields)
def test_the_agent_uses_every_field_of_a_request(field):
    source = "".join(path.read_text() for path in Path(agent.__file__).parent.rglob("*.py"))
    methods = inspect.getsource(Request).replace("self.", "request.")
    assert re.search(rf"request\.{field}\b", source + methods)


def test_all_that_a_real_agent_says_is_strictly_an_agent_message(site):
    site.settings.directory.mkdir(mode=0o700)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(site.settings.agent_socket))
        listener.listen()
        job = site.job("scopes.modules")
        connection, _ = listener.accept()
    arm = {"capture_id": "a", "timeout_s": 60, "first_step_timeout_s": 60}
    requests = [
        {"request_id": 1, "get_status": {}},
        {"request_id": 2, "switch_scopes": {"changes": [{"pattern": "x"}]}},
        {"request_id": 4, "get_steps": {}},
        {"request_id": 6, "get_steps": {"first_step": 0}},
        {"request_id": 5, "get_threads": {}},
        {"request_id": 7, "get_run_log": {}},
        {"watch": {"rules": [{"id": "r", "slow_s": 1e-4}]}},
        {"get_ring": {}},
        {"get_exit_note": {}},
        {"set_gauges": {"gauges": [{"name": "workers_bytes"}]}},
        {"request_id": 9, "get_memory": {"seconds": 0.1}},
        {"request_id": 8, "get_collectives": {}},
        {"follow": arm},
        {"request_id": 3, "arm": {**arm, "options": {"active_iters": 50}}},
    ]
    awaited = {"watch": "caught", "follow": "attach", "arm": "result"}
    awaited.update(get_collectives="collectives", get_memory="memory")
    heard = set()
    with connection, connection.makefile("rb") as lines:
        for request in requests:
            connection.sendall(encode(DaemonMessage(**request)))
            expected = awaited.get([*request][-1])
            while expected and expected not in heard:
                line = lines.readline()
                assert not re.search(rb'"[a-z]+[A-Z]\w*":', line)
                heard.add(json_format.Parse(line, AgentMessage()).WhichOneof("body"))
    every = {field.name for field in AgentMessage.DESCRIPTOR.oneofs[0].fields}
    assert heard == every - {"devices"}  # the tests of a device's health have that one
    job.finish()
