import sys

import pytest

from hitfinder import cli


@pytest.fixture
def run_command(capsys, monkeypatch):
    """A function that runs a command in this process, and returns its exit code and output."""

    def run_in_process(*arguments):
        monkeypatch.setattr(sys, "argv", ["hitfinder", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, "".join(capsys.readouterr())

    return run_in_process
