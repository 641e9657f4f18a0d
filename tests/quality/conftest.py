from tests.support.broker import broker  # noqa: F401
from tests.support.browser import page  # noqa: F401
from tests.support.fleet import fleet  # noqa: F401
