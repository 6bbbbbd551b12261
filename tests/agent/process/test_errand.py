"""An answer that comes from a thread of its own."""

import threading

from profd.agent._process import guard
from profd.agent._process.errand import Errand
from tests.support.site import eventually


class Counting(Errand):
    def __init__(self):
        super().__init__("count")
        self.runs, self.may_end = 0, threading.Event()

    def request(self, request_id):
        if self._join(request_id):
            self._start(self._work)

    def _work(self):
        self.may_end.wait()
        self.runs += 1
        return {"runs": self.runs}


def test_requests_that_come_meanwhile_share_one_answer():
    errand = Counting()
    errand.request(1)
    errand.request(2)
    assert errand.answers() == []
    errand.may_end.set()
    assert eventually(errand.answers) == [{"request_id": n, "count": {"runs": 1}} for n in (1, 2)]
    errand.request(3)
    assert eventually(errand.answers) == [{"request_id": 3, "count": {"runs": 2}}]


def test_a_job_that_is_out_of_threads_gets_an_answer_and_can_be_asked_again(monkeypatch):
    def refuse(function):
        raise RuntimeError("can't start new thread")

    errand = Counting()
    errand.may_end.set()
    with monkeypatch.context() as patch:
        patch.setattr(guard, "spawn", refuse)
        errand.request(1)
    assert errand.answers()[0]["count"] == {"problem": "its agent could not start a thread"}
    errand.request(2)
    assert eventually(errand.answers)[0]["count"] == {"runs": 1}


def test_nothing_starts_once_the_job_is_exiting():
    errand = Counting()
    errand.may_end.set()
    assert errand.on_exit()
    errand.request(1)
    assert (errand.answers(), errand.runs) == ([], 0)
