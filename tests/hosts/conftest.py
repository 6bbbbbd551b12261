import pytest

from tests.support.cluster import Cluster


@pytest.fixture
def cluster():
    with Cluster() as made:
        yield made


@pytest.fixture(scope="module")
def shared_cluster():
    with Cluster() as made:
        yield made
