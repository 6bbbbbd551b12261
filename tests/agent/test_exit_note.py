"""How Python ended is noted, and ends just as it would have."""

import sys

import pytest

from profd.client import diagnose_death
from tests.support.site import eventually

IN_CHILD = """
import multiprocessing
def fail():
    from profd import agent
    import time
    agent.step(), time.sleep(0.5), 1 / 0
if __name__ == "__main__":
    child = multiprocessing.get_context("{}").Process(target=fail)
    child.start(), child.join()
"""
NOISY = """
class Noisy(Exception):
    def __str__(self):
        return str(print("called", file=sys.stderr))
    __repr__ = __str__
"""
ENDINGS = {
    "raise KeyError('a')": ("exception", "KeyError: 'a'"),
    "sys.exit('no data')": ("exception", "SystemExit: no data"),
    "sys.exit(3)": ("status", ""),
    "raise SystemExit(3)": ("status", ""),
    "raise KeyboardInterrupt": ("exception", "KeyboardInterrupt"),
    "class Odd(Exception):\n __str__ = None\nraise Odd": ("exception", "Odd"),
    "raise ValueError('\\udc80' + 'x' * 10**6)": ("exception", "ValueError: ?xxx"),
    NOISY + "raise Noisy('a', 1)": ("exception", "Noisy: a, 1"),
    NOISY + "raise KeyError(Noisy())": ("exception", "KeyError"),
    "sys.exit(1, 2)": ("exception", "TypeError"),
    "class A:\n stop = sys.exit\nA().stop(4)": ("status", ""),
    "import pickle\npickle.loads(pickle.dumps(sys.exit))(5)": ("status", ""),
    "try:\n sys.exit(2)\nexcept SystemExit:\n pass": None,
    "import code\ncode.InteractiveInterpreter().runsource('1 / 0')": None,
    "sys.exit(256)": None,
    IN_CHILD.format("fork"): ("exception", "ZeroDivisionError"),
    IN_CHILD.format("spawn"): ("exception", "ZeroDivisionError"),
}


@pytest.mark.parametrize("code", ENDINGS, ids=range(len(ENDINGS)))
def test_an_ending_is_noted_and_unchanged(shared_site, tmp_path, code):
    site, script = shared_site, tmp_path / "job.py"
    script.write_text(f"import sys\nif __name__ == '__main__':\n sys.stdin.read()\n{code}\n")
    site.client.info()
    ours, plain = (site.start([sys.executable, script], agent=agent) for agent in (True, False))
    # The agent answers in order, so it has handed over its note's file by then.
    eventually(lambda: any(p.pid == ours.pid and not p.stale for p in site.client.processes()))
    for job in (ours, plain):
        job.process.stdin.close()
        job.process.wait()
    assert ours.process.returncode == plain.process.returncode
    if sys.version_info >= (3, 11) or "(1, 2)" not in code:  # 3.10 shows the frame of any wrapper
        assert ours.stderr == plain.stderr
    deaths = [death for each in site.client.postmortems(ours.pid) for death in each.processes]
    if ENDINGS[code] is None:
        assert deaths == []
    else:
        [death], (cause, exception) = deaths, ENDINGS[code]
        assert death.cause == cause and death.exception.startswith(exception)
        assert "job.py" in death.where or code == "raise SystemExit(3)"


PEER = "RuntimeError('/gloo/transport/tcp: timed out')"
HIDDEN = {
    "a collective in a finally": f"try:\n load()\nfinally:\n raise {PEER}",
    "a wrapper": "try:\n load()\nexcept OSError as e:\n raise RuntimeError('no') from e",
    "a worker's traceback": (
        "try:\n load()\nexcept OSError:\n text = traceback.format_exc()\n"
        "raise OSError('Caught in a worker.\\nOriginal ' + text)"
    ),
    "a group": "try:\n load()\nexcept OSError as e:\n one = e\nraise ExceptionGroup('g', [one])",
}


@pytest.mark.parametrize("name", HIDDEN)
def test_the_error_behind_another_is_named_with_its_line(shared_site, tmp_path, name):
    if name == "a group" and sys.version_info < (3, 11):
        pytest.skip("needs ExceptionGroup")
    site, script = shared_site, tmp_path / "job.py"
    load = "def load():\n raise OSError('Missing keys:\\n\\tbias')"
    script.write_text(f"import sys, traceback\n{load}\nsys.stdin.read()\n{HIDDEN[name]}\n")
    site.client.info()
    job = site.start([sys.executable, script])
    eventually(lambda: any(p.pid == job.pid and not p.stale for p in site.client.processes()))
    job.process.stdin.close()
    job.process.wait()
    finding = diagnose_death(*site.client.postmortems(job.pid)).finding
    assert "bias" in finding and f"load ({script}:3)" in finding and "gloo" not in finding
