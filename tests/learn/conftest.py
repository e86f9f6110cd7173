from tests.browser import page  # noqa: F401
from tests.learn.commands import hitfinder  # noqa: F401
