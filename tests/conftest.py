import signal

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.simulator.site import SimulatedSite, job_variables  # noqa: E402
from tests.support.cluster import Cluster  # noqa: E402
from tests.support.forking import ForkServer  # noqa: E402
from tests.support.site import JOBS, Site, build_guard, job_environment  # noqa: E402

# A run in a shell's background ignores SIGINT, and so would the programs that tests interrupt.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--fork-jobs", action="store_true", help="fork jobs from a process that has imported torch"
    )


@pytest.fixture(scope="session", autouse=True)
def fork_server(request):
    if not request.config.getoption("--fork-jobs"):
        return
    simulated = [bool(test.get_closest_marker("sim")) for test in request.session.items]
    if not all(simulated):
        Site.fork_server = ForkServer(JOBS, job_environment())
        request.addfinalizer(Site.fork_server.close)
    if any(simulated):
        SimulatedSite.fork_server = ForkServer(JOBS, job_environment() | job_variables())
        request.addfinalizer(SimulatedSite.fork_server.close)


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("recorders")
    if marker and len(marker.args) > 1:
        metafunc.parametrize("recorder", marker.args, indirect=True)


@pytest.fixture(autouse=True)
def recorder(request, monkeypatch):
    marker = request.node.get_closest_marker("recorders")
    name = getattr(request, "param", marker.args[0] if marker else "auto")
    monkeypatch.setattr(Site, "recorder", name)
    return name


@pytest.fixture(autouse=True)
def strict_analysis(monkeypatch):
    """An error in a rule fails the test, where a user would get a warning."""
    monkeypatch.setattr("profd.trace._findings.failures.CAUGHT", ())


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


@pytest.fixture
def sim_site():
    """Its jobs run on the simulated device. The test needs the marker `sim`."""
    made = SimulatedSite()
    yield made
    made.close()


@pytest.fixture(scope="module")
def shared_sim_site():
    made = SimulatedSite()
    yield made
    made.close()


@pytest.fixture(scope="module")
def hazardous_job(shared_site):
    """Misbehaves on request, and must end cleanly all the same."""
    started = shared_site.job("hazards.anything")
    yield started
    started.finish()


@pytest.fixture
def cluster():
    with Cluster() as made:
        yield made


@pytest.fixture(scope="module")
def shared_cluster():
    with Cluster() as made:
        yield made


@pytest.fixture(scope="session")
def guarded(tmp_path_factory):
    return build_guard(tmp_path_factory.mktemp("guard"))
