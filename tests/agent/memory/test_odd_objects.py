"""No object makes a look at the memory run the job's code, or fail."""

import ctypes
import functools
import itertools
import queue
import sys
import types
from types import SimpleNamespace

import pytest

from profd.agent._memory import census, objects, skipping
from profd.agent._memory.lines import Lines
from profd.agent._memory.walk import Walk

ran = []


def spying(base, *names, meta=type):
    """A subclass that notes each call of these methods."""

    def spy(name):
        def method(*args):
            ran.append(name)
            return getattr(base, name)(*args)

        return method

    return meta("Spy", (base,), {"__hash__": base.__hash__, **{name: spy(name) for name in names}})


Text = spying(str, "__eq__", "__hash__", "__str__", "__format__", "__repr__", "startswith")
Compared = spying(object, meta=spying(type, "__eq__"))


def own(**members):
    return type("Own", (), {"__module__": "the_job", **members})


def renamed():
    kind = own()
    kind.__name__ = Text("Renamed")
    return kind()


def with_a_named_member():
    return type("Own", (), {"__module__": "the_job", "__slots__": (), Text("kept"): [1]})


def with_defaults():
    def function(argument=None):
        pass

    function.__defaults__ = spying(tuple, "__len__", "__reversed__")([[1]])
    return function


def with_a_constant():
    def function(kept):
        kept.append("constant")

    code, odd = function.__code__, spying(object, "__hash__", "__repr__")()
    constants = tuple(odd if each == "constant" else each for each in code.co_consts)
    function.__code__ = code.replace(co_consts=constants)
    return function


def named_module():
    module = types.ModuleType("plain")
    module.__name__ = Text("named")
    return module


_GETTER = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p)(
    lambda *_: ran.append("__dict__") or {}
)
_NAME = ctypes.create_string_buffer(b"__dict__")
_GETSET = (ctypes.c_void_p * 5)(ctypes.addressof(_NAME), ctypes.cast(_GETTER, ctypes.c_void_p))


def lazy_proxy():
    """As wrapt's and lazy-object-proxy's, its `__dict__` is a getter in C that calls Python."""
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)
    getter = new(("PyDescr_NewGetSet", ctypes.pythonapi))(object, _GETSET)
    return type("Proxy", (), {"__dict__": getter})()


ODD = {
    "a lazy proxy": lazy_proxy,
    "a key whose class compares": lambda: {Compared(): [1]},
    "a global whose class compares": Compared,
    "a __dict__ whose class compares": lambda: type("Hidden", (), {"__dict__": Compared()})(),
    "a class's name": renamed,
    "a member's name": with_a_named_member,
    "default arguments": with_defaults,
    "a constant": with_a_constant,
    "a module's name": named_module,
    "a C object's subclass": lambda: spying(itertools.cycle, "__getattribute__", "__next__")([[1]]),
    "a key too long to print": lambda: {10**5000: [1]},
}


@pytest.fixture
def job(monkeypatch):
    module = types.ModuleType("the_job")
    module.__file__ = __file__
    modules = {name: sys.modules[name] for name in ("sys", "builtins")} | {"the_job": module}
    monkeypatch.setattr(objects, "sys", SimpleNamespace(modules=modules))
    skipping.skipped.clear()
    module.__modules__ = modules
    return module


def look():
    found = []
    Walk(lambda place, value, amount: found.append(place.name), lambda: None).run([])
    Lines([], lambda: None).adding_to("kept", "")
    return found


@pytest.mark.parametrize("name", ODD)
def test_it_runs_none_of_an_objects_code(job, name):
    job.odd, job.plain = ODD[name](), [1]
    if isinstance(job.odd, types.ModuleType):
        job.__modules__.update({"odd": job.odd, Text("again"): job})
    ran.clear()
    assert "plain" in look() and ran == [] and not skipping.skipped


def in_a_cycle():
    return (kept := itertools.cycle(map(bytearray, itertools.repeat(999)))), kept.__next__


def in_a_tee():
    ahead, behind = itertools.tee(map(bytearray, itertools.repeat(999)))
    return behind, ahead.__next__


def in_a_generator():
    def produce():
        made = []
        while True:
            yield made.append(bytearray(999))

    return (kept := produce()), kept.__next__


def in_a_queue():
    return (kept := queue.SimpleQueue()), lambda: kept.put(bytearray(999))


def around_a_list(wrap):
    items = []
    return lambda: (wrap(items), lambda: items.append(bytearray(999)))


def in_a_cache(maxsize):
    def wrap(items):
        source = [items]
        (kept := functools.lru_cache(maxsize)(source.pop))()
        return kept

    return around_a_list(wrap)


BEHIND = {
    "cycle": in_a_cycle,
    "tee": in_a_tee,
    "generator": in_a_generator,
    "queue": in_a_queue,
    "partial": around_a_list(lambda items: functools.partial(print, file=items)),
    "method": around_a_list(lambda items: items.append),
    "iterators": around_a_list(lambda items: enumerate(zip(items, "a", strict=False))),
    "cache": in_a_cache(None),
    "bounded cache": in_a_cache(8),
}


@pytest.mark.parametrize("name", BEHIND)
def test_what_grows_behind_a_c_object_goes_by_that_objects_name(job, name):
    job.kept, add = BEHIND[name]()
    counter = census.Census(SimpleNamespace(count=0), lambda: None)
    for walk in range(3):
        for _ in range(100):
            add()
        counter.look([], is_last=walk == 2)
    [holder] = counter.holders([], False, [])
    assert holder["name"].startswith("kept") and holder["length"] == pytest.approx(300, abs=6)
    assert holder["bytes"] == pytest.approx(300 * 1080, rel=0.1) and not skipping.skipped


def test_an_object_that_cannot_be_read_is_left_out_alone(job, monkeypatch):
    class Broken(list):
        pass

    newest = objects.newest
    monkeypatch.setattr(objects, "newest", lambda *a: 1 / 0 if type(a[0]) is Broken else newest(*a))
    job.before, job.broken, job.after = [[1]], Broken([[1]]), [[1]]
    assert {"before[0]", "after[0]"} <= set(look())
    items = [(Broken(), bytes(100_000)) for _ in range(20)]
    weighed = census.Census(None, lambda: None)._weigh(items, len(items), gain=10)
    assert weighed["bytes"] == pytest.approx(20 * 100_000, rel=0.02)
    assert skipping.skipped == {"Broken"}
