"""For each rule, a made-up job that it must explain, and a near miss that it must leave alone.

An example has its rule's name. It takes `miss` and `device`, and returns a `Job`,
or one for each rank.
"""

from typing import NamedTuple

from tests.support.sampled_scenes import job

EXAMPLES = {}


class Example(NamedTuple):
    build: object
    cause: str | None
    """None if it gives only a verdict."""
    where: str | None
    """The function that the finding must name."""
    words: str
    """Its headline or its advice must have these."""
    devices: tuple[bool, ...]


def example(cause, where, words="", devices=(False, True)):
    """By default, it must hold both on a CPU and with a device."""

    def declare(build):
        EXAMPLES[build.__name__] = Example(build, cause, where, words, devices)
        return build

    return declare


CPU, DEVICE = (False,), (True,)


def steps_of(step, device, times=10):
    """Each step ends once the device has caught up, so that the host's time is exposed."""

    def whole_step(made, number):
        step(made, number)
        if device:
            made.block()
        made.end_step()

    return job(whole_step, times, device)


def mentions(*settings):
    return {"mentions": [["configure", "/job/train.py", 3, setting] for setting in settings]}
