import pytest
from cluster import Cluster
from jobs import Job


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture
def cluster():
    with Cluster() as started:
        yield started
