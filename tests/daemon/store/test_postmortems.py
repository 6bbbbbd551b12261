"""A crash loop cannot flood the store."""

from profd.daemon._store import postmortems
from profd.daemon._store.postmortems import PostmortemStore
from profd.daemon._store.store import MAX_INCIDENT_CAPTURES, Store
from profd.model import Capture, Death, Postmortem, Selector, State, Target


def save(store, number, command, **fields):
    death = Death(pid=number, time=number, command=command, **fields)
    store.save(Postmortem(id=f"{number:08x}", processes=(death,)))


def pids(store):
    return [each.processes[0].pid for each in store.newest(Selector(), 0)]


def test_a_loop_keeps_its_first_and_its_newest_and_pushes_out_no_other_job(tmp_path, monkeypatch):
    monkeypatch.setattr(postmortems, "MAX_OF_ONE_COMMAND", 4)
    store = PostmortemStore(tmp_path)
    for number in range(1, 30):
        save(store, number, "python loop.py" if number > 1 else "python other.py")
    assert pids(store) == [1, 2, 27, 28, 29]


def test_the_number_and_the_size_of_all_are_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(postmortems, "MAX_POSTMORTEMS", 5)
    monkeypatch.setattr(postmortems, "MAX_BYTES", 25_000)
    store = PostmortemStore(tmp_path)
    for number in range(1, 10):
        save(store, number, f"python sweep.py {number}")
    assert pids(store) == [5, 6, 7, 8, 9]
    for number in range(10, 14):
        save(store, number, f"python sweep.py {number}", exception="x" * 10_000)
    assert pids(store) == [12, 13]


def test_a_loops_captures_push_out_only_each_other(tmp_path):
    store, ids = Store(tmp_path, 1 << 30), []
    jobs = [("local", "python loop.py"), ("postmortem", "python other.py")]
    for number, (caller, command) in enumerate(jobs + [("postmortem", "python loop.py")] * 60):
        ids.append(store.create())
        fields = {"state": State.PARTIAL, "caller": caller, "targets": (Target(command=command),)}
        store.save(Capture(id=ids[-1], created=number, **fields))
        store.unlock(ids[-1])
    store.evict()
    assert [c.id for c in store.captures()] == ids[:2] + ids[1 - MAX_INCIDENT_CAPTURES :]
    assert store.resolve("last") == ids[0]


def test_a_damaged_file_is_left_out_and_a_removed_capture_is_not_offered(tmp_path):
    store = PostmortemStore(tmp_path)
    for number in (1, 2):
        save(store, number, "python train.py", capture_id="0123abcd")
    min((tmp_path / "postmortems").iterdir()).write_text('{"format": 1, "postm')
    [[death]] = [each.processes for each in store.newest(Selector(), 0)]
    assert (death.pid, death.capture_id) == (2, "") and "removed" in death.notes[0]
