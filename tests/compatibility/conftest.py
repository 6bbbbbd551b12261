import pytest

from tests.support.release import Release


@pytest.fixture
def release(tmp_path):
    """The last one that today's code does not work with."""
    return Release("0.1.0", tmp_path)
