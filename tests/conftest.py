import os
import re

import pytest
from hypothesis import HealthCheck, settings

from tests.support.coral import coral  # noqa: F401
from tests.support.mcu import connect_mcu  # noqa: F401

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keep the tests, and the processes that they start, out of the user's cache and keys."""
    home = tmp_path_factory.mktemp("home")
    os.environ["EDGEQ_CACHE"] = str(home / "cache")
    os.environ["XDG_CONFIG_HOME"] = str(home / "config")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failing_unexpected_skips((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failing_unexpected_skips((yield))


def _failing_unexpected_skips(report):
    """CI installs everything, and says in EDGEQ_TEST_SKIPS which reasons to skip are left."""
    allowed = os.environ.get("EDGEQ_TEST_SKIPS")
    if report.skipped and allowed and not re.search(allowed, str(report.longrepr)):
        report.outcome, report.longrepr = "failed", f"skipped unexpectedly: {report.longrepr}"
    return report
