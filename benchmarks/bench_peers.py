"""train-doctor and TraceML on the CPU exam, and what each tool adds to a step.

`python -m benchmarks.bench_peers PART [JOB...]` runs one of `train-doctor`, `traceml` and `cost`.
"""

import json
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import median_pair
from benchmarks.rows import Row
from tests.exam.case import Case
from tests.exam.sitting import load_cases
from tests.support.site import Site

JOB = Path(__file__).with_name("peer_job.py")
PATIENCE_S, ROUNDS = 180, 9

# The part of the step that a job's fix shortens. Model-labelled, from the jobs' docstrings.
INPUT, MODEL, REST, RANKS = "input", "model", "the rest", "ranks"
_JOBS_OF = {
    (INPUT,): """adaptation birdsong bookshop cardiology census churn collider_events faces
        far_storage gymnasts intents keywords leaves molecules motorways proposals receipts reviews
        satellite sign_language sleep_stages thumbnails turbines voicemail weld_defects wildlife""",
    (INPUT, REST): "arcade cartpole clicks links radar replay traffic_lights weak_labels weather",
    (MODEL,): """accumulated activations autocomplete citations container contracts crowded_host
        deep_tabular depth_maps entities guarded headlines housing insurance_claims job_adverts
        limericks linear_probe mixed_lengths pendulums playlists ported radiance_field ragged
        remote_control rented_box reproducible roomy sentiment shared_node simulator sorted_shards
        spiking streaming_rnn tagging textiles toxicity transcripts translator two_stages
        word_vectors""",
    (MODEL, REST): """addresses critic fraud herbarium parking_lots parser prototypes shop_search
        transfer warehouse_robots""",
}
_PARTS = {name: parts for parts, names in _JOBS_OF.items() for name in names.split()}
_PART_OF_FINDING = {
    "dataloader_bound": INPUT,
    "cpu_bound_preprocessing": INPUT,
    "checkpoint_in_hot_loop": REST,
    "logging_in_hot_loop": REST,
    "ddp_accumulation_without_no_sync": RANKS,
    "no_torch_compile": MODEL,
    "INPUT_BOUND": INPUT,
    "RESIDUAL_HEAVY": REST,
    "COMPUTE_BOUND": MODEL,
    "STRAGGLER": RANKS,
    "INPUT_STRAGGLER": RANKS,
    "COMPUTE_STRAGGLER": RANKS,
}


class Said(NamedTuple):
    """A peer's first finding."""

    kind: str = "nothing"
    words: str = ""
    """Its headline and its advice."""
    evidence: str = ""


def output(site: Site, *command: object, agent: bool = False) -> str:
    job = site.start([sys.executable, *command], agent=agent, cwd=site.root)
    with suppress(subprocess.TimeoutExpired):
        job.process.wait(PATIENCE_S)
    job.kill()
    site.jobs.remove(job)
    return "\n".join(job.remaining_lines())


def with_train_doctor(site: Site, job: tuple[str, str], ranks: int = 1, *options: str) -> Said:
    torchrun = "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"
    command = sys.executable, *torchrun * (ranks > 1), JOB, "train-doctor", *job
    report = output(site, "-m", "train_doctor", "profile", "--json", *options, "--", *command)
    found = json.loads(report or '{"error": "it gave no answer"}')
    if found["error"]:
        return Said("failed", evidence=str(found["error"]))
    for first in found["findings"]:
        return Said(first["id"], f"{first['title']} {first['suggestion']}", first["evidence"])
    return Said()


def with_traceml(site: Site, job: tuple[str, str], ranks: int = 1) -> Said:
    program = Path(sys.executable).with_name("traceml")
    output(site, program, "run", JOB, f"--nproc-per-node={ranks}", "--args", "traceml", *job)
    for path in site.root.glob("logs/*/final_summary.json"):
        first = json.loads(path.read_text())["primary_diagnosis"]
        return Said(first["kind"], f"{first['status']} {first['action']}", first["summary"])
    return Said("failed")


def leads_to_remedy(case: Case, said: Said) -> bool:
    """The exam's own rule, on a peer's text."""
    text = f"{said.words} {said.evidence}"
    return (
        (not case.where or any(re.search(rf"\.{name}\b", text) for name in case.where))
        and re.search(case.remedy, said.words, re.IGNORECASE) is not None
        and (case.rank is None or f"r{case.rank}" in text.lower())
    )


def scores(peer: str, tool: Callable[..., Said], *names: str) -> Iterator[Row]:
    """That the model takes the time is said of healthy jobs too, and does not count as blame."""
    remedies, parts, blames = [], [], []
    for name, case in load_cases().items():
        if names and name not in names:
            continue
        with closing(Site(**case.env)) as site:
            said = tool(site, (case.build.__module__, name), case.ranks)
        part = _PART_OF_FINDING.get(said.kind)
        if case.healthy:
            blames.append(part not in (None, MODEL))
            marks = ("blamed",) * blames[-1]
        else:
            remedies.append(leads_to_remedy(case, said))
            right = _PARTS.get(name, (REST,)) + (RANKS,) * (case.ranks > 1)
            parts.append(remedies[-1] or part in right)
            marks = ("remedy",) * remedies[-1] + ("part",) * parts[-1]
        print(peer, name, said.kind, marks, said.evidence[:200], file=sys.stderr, flush=True)
    yield Row(f"{peer}: first findings that lead to the remedy, of {len(parts)}", sum(remedies), "")
    yield Row(f"{peer}: those that name the right part of the step", sum(parts), "")
    yield Row(f"{peer}: healthy jobs that are blamed, of {len(blames)}", sum(blames), "")


def costs() -> Iterator[Row]:
    """Fresh jobs in turn. train-doctor's window is longer than the job, so it records all of it."""
    for job in ("benchmarks.job", "dense"), ("tests.exam.jobs.healthy", "tabular"):
        tools = {
            "no tool": lambda site, job: output(site, JOB, "", *job),
            "profd": lambda site, job: (
                site.client.info(),
                output(site, JOB, "", *job, agent=True),
            ),
            "train-doctor": lambda site, job: with_train_doctor(site, job, 1, "--seconds=60"),
            "TraceML": with_traceml,
        }
        times: dict[str, list[float]] = {name: [] for name in tools}
        for _ in range(ROUNDS):
            for name, tool in tools.items():
                with closing(Site()) as site:
                    tool(site, job)
                    times[name].append(float((site.root / "step_ms").read_text()))
        print(job[1], times, file=sys.stderr, flush=True)
        bare = times.pop("no tool")
        for name, steps in times.items():
            step_ms, bare_ms = median_pair(list(zip(steps, bare, strict=True)))
            yield Row(f"A step of {job[1]} with {name}", step_ms, "ms", None, bare_ms, "no tool")


def measure(part: str = "", *names: str) -> Iterator[Row]:
    for peer, tool in ("train-doctor", with_train_doctor), ("TraceML", with_traceml):
        if part in ("", peer.lower()):
            yield from scores(peer, tool, *names)
    if part in ("", "cost"):
        yield from costs()


if __name__ == "__main__":
    for row in measure(*sys.argv[1:]):
        print(row, flush=True)
