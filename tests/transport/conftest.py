from tests.run.conftest import detector, set_fault, start_daemon  # noqa: F401
