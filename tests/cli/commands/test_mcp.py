"""`profctl mcp`, through the SDK's own client."""

import asyncio
import json
import shlex
import sys

import psutil
import pytest

from tests.support.site import PROFCTL, eventually

mcp = pytest.importorskip("mcp")
PYTHON = shlex.quote(sys.executable)
TRAIN = """
import time, torch
torch.manual_seed(0)
weight = torch.ones(4, requires_grad=True)
def upload():
    time.sleep(0.02)
import profd.agent
for step in range(20_000):
    weight.sum().backward()
    time.sleep(0.005)
    upload()
    profd.agent.step()
"""


def session(site, talk):
    async def main():
        arguments = {"args": [*PROFCTL[1:], "mcp"], "env": site.env, "cwd": site.root}
        async with mcp.Client(mcp.StdioServerParameters(command=PROFCTL[0], **arguments)) as client:

            async def call(tool, **arguments):
                result = await client.call_tool(tool, arguments)
                assert not result.is_error, result.content
                assert len(json.dumps(result.structured_content)) < 4000
                return result.structured_content

            await talk(client, call)

    asyncio.run(main())


def test_an_assistant_diagnoses_edits_and_compares(site):
    (site.root / "train.py").write_text(TRAIN)
    site.client.info()
    job = site.start([sys.executable, site.root / "train.py"])
    eventually(lambda: any(each.step > 5 for each in site.client.processes()))

    async def talk(client, call):
        [process] = (await call("list_jobs"))["processes"]
        finding = (await call("diagnose", pid=process["pid"]))["findings"][0]
        assert finding["cause"] == "blocking-call"
        job.process.kill()
        job.process.wait()
        assert "SIGKILL" in (await call("read_postmortem", pid=job.pid))["finding"]
        assert (await call("read_history", pid=job.pid))["runs"][0]["ended"]

        lines = TRAIN.split("\n")
        lines[int(finding["where"].rpartition(":")[2].rstrip(")")) - 1] = "    pass"
        (site.root / "fixed.py").write_text("\n".join(lines))
        found = await call("compare", a=f"{PYTHON} train.py", b=f"{PYTHON} fixed.py")
        assert found["answer"].startswith("B is faster") and found["results_agree"]
        assert found["lines"][0]["where"].startswith("upload (")

    session(site, talk)


def test_tools_that_run_or_attach_are_marked_and_leave_nothing_behind(site):
    (site.root / "train.py").write_text(TRAIN)
    (site.root / "dies.py").write_text("import torch\nprint('{not json')\n1 / 0\n")

    async def talk(client, call):
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        marked = {name for name, tool in tools.items() if tool.annotations.destructive_hint}
        assert marked == {"attach_and_diagnose", "profile", "compare"}
        assert all(tool.description and tool.output_schema for tool in tools.values())
        error = await client.call_tool("diagnose", {"pid": 4_000_000})
        assert error.is_error and "There is no process 4000000" in error.content[0].text
        error = await client.call_tool("compare", {"a": "--help", "b": "true", "folder": "absent"})
        assert error.is_error and "No such file" in error.content[0].text

        died = await call("profile", command=f"{PYTHON} dies.py")
        assert died["exit_status"] == 1 and "ZeroDivisionError" in died["postmortem"]["finding"]
        cut = await call("profile", command=f"{PYTHON} {site.root}/train.py", timeout_s=12)
        assert cut["diagnosis"]["findings"][0]["where"].startswith("upload (")
        commands = (each.info["cmdline"] or () for each in psutil.process_iter(["cmdline"]))
        assert not any(f"{site.root}/train.py" in words for words in commands)

    session(site, talk)
