import pytest

from hloserve.cli.main import launch


@pytest.fixture
def run(capsys):
    """Runs a command in this process, and returns its status and standard output."""

    def run(*arguments):
        status = launch(list(map(str, arguments)))
        return status, capsys.readouterr().out

    return run
