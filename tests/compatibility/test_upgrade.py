"""An upgrade replaces profd's files under the daemons and jobs that are running."""

import shutil
from pathlib import Path

import profd.agent
from profd.model import Rule
from tests.support.site import eventually, named


def test_todays_agent_needs_none_of_its_files_once_torch_is_imported(site, tmp_path):
    agent = shutil.copytree(Path(profd.agent.__file__).parent, tmp_path / "profd/agent")
    env = {"PYTHONPATH": str(agent / "_boot")}
    job = site.job("data.workers", "fork", "short", agent=False, env=env)
    shutil.rmtree(agent)
    site.client.add_rule(Rule(slow_s=1e-3))
    everything = dict.fromkeys(("shapes", "stacks", "memory", "modules", "workers"), True)
    spans = site.spans(site.capture(job, active_iters=8, **everything))
    assert named(spans, "collate#slow_collate")
    eventually(site.client.incidents)
    job.finish()
