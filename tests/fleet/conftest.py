import pytest

from tests.support.boards import swarm  # noqa: F401
from tests.support.broker import broker  # noqa: F401
from tests.support.browser import page  # noqa: F401
from tests.support.fleet import LocalFleet, fleet  # noqa: F401


@pytest.fixture
def idle(tmp_path):
    """A fleet with no server and no devices."""
    with LocalFleet(tmp_path) as local:
        yield local
