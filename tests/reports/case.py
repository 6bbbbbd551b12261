"""What a job declares, and how an answer is marked against that."""

import re
from collections.abc import Callable
from typing import NamedTuple

CASES = {}


class Case(NamedTuple):
    job: Callable
    command: str
    """What a user would run: `stacks`, `postmortem` or `memory`."""
    names: str = ""
    """Functions or holders where the fault or its remedy lies. The answer needs one of them."""
    mechanism: str = ""
    """A pattern that the answer must match, where the place alone does not lead to the fix."""
    ranks: int = 1
    rank: int | None = None
    """The rank at fault, which must be the first that the answer names by itself."""
    ends: str = ""
    """For `--plain`: a pattern for the fatal signal's name, or else for stderr."""
    grows: str = "bytes"
    """For `--plain`: what piles up, of `bytes`, `threads` and `children`."""

    def lacks(self, answer):
        """What the answer would need to be right."""
        # The names of the job, its files and its functions must not pass for an explanation.
        text = re.sub(rf"[\w./-]+\.py\b|\b{self.job.__name__}\b", "", answer)
        lacking = []
        if self.names:
            text, found = re.subn(rf"\b({'|'.join(self.names.split())})\b", "", text)
            if not found:
                lacking.append(" or ".join(self.names.split()))
        if self.mechanism and not re.search(self.mechanism, text, re.IGNORECASE):
            lacking.append(f"/{self.mechanism}/")
        first = re.findall(r"\b[Rr]ank (\d+)", text)[:1]
        if self.rank is not None and first != [str(self.rank)]:
            lacking.append(f"rank {self.rank} first")
        return lacking


def case(command, **labels):
    def declare(job):
        CASES[job.__name__] = Case(job, command, **labels)
        return job

    return declare
