import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.site import Site, build_guard  # noqa: E402


@pytest.fixture
def site():
    made = Site()
    yield made
    made.close()


@pytest.fixture(scope="module")
def shared_site():
    """For tests that can share one job, which takes seconds to start."""
    made = Site()
    yield made
    made.close()


@pytest.fixture(scope="session")
def guarded(tmp_path_factory):
    return build_guard(tmp_path_factory.mktemp("guard"))
