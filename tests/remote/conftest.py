import pytest

from tests.remote.client import ClientPool


@pytest.fixture(scope="session")
def client_pool():
    pool = ClientPool()
    yield pool
    pool.close()
