import subprocess

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.site import ROOT, Site  # noqa: E402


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
    """The environment for a job in which a use of freed profiler memory crashes at once."""
    library = tmp_path_factory.mktemp("guard") / "guard.so"
    source = ROOT / "tests/support/guard_allocator.cpp"
    subprocess.run(["g++", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    return {"LD_PRELOAD": str(library)}
