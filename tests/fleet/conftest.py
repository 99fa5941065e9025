import pytest


@pytest.fixture
def fleet(replica, tmp_path, database_url):
    """Makes so many replicas on one database and the test's clock."""

    def make(count, **settings):
        given = {"database_url": database_url} | settings
        return [replica(state_dir=tmp_path / f"replica{n}", **given) for n in range(count)]

    return make
