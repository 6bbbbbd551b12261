"""What a capture notes of the cores that a job got."""

import multiprocessing
import os
import threading
import time
from itertools import count

from profd.agent._recorders.facts.usage import Usage
from profd.agent._steps import cpu_curve


def work(pipe):
    pipe.recv()
    end = time.process_time() + 0.05
    while time.process_time() < end:
        pass
    pipe.send("worked")
    pipe.recv()


def test_a_childs_time_counts_while_it_lives_and_is_kept_when_it_ends():
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=work, args=(theirs,), daemon=True)
    child.start()
    usage = Usage(threading.get_native_id())
    ours.send("work"), ours.recv()
    living = usage.lap()
    ours.send("end"), child.join()
    assert living["children_s"] >= 0.05 and usage.lap()["children_s"] > -0.03
    assert living["first_core"] == min(os.sched_getaffinity(0))


def test_the_curve_of_a_long_window_keeps_its_start_and_one_thread(monkeypatch):
    clock = count(10**9, 10**7)
    monkeypatch.setattr(cpu_curve, "time_ns", lambda: next(clock))
    curve, tid = cpu_curve.CpuCurve(), threading.get_native_id()
    for tick in range(12_000):
        curve.add(tid, tick * 10**7)
    columns = curve.columns()
    assert columns["at_us"][0] == 10**6 and columns["ran_us"] == sorted(columns["ran_us"])
    curve.add(0)
    assert curve.columns() == {"at_us": [], "ran_us": []}
