from itertools import count

import pytest


@pytest.fixture
def traced(tmp_path):
    """Stores an `OnMachine` as a capture, and loads it."""
    numbers = count()
    return lambda job, **facts: job.trace(tmp_path / str(next(numbers)), **facts)
