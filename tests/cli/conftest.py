import pytest

from hloserve import LLM
from hloserve.cli.main import launch


@pytest.fixture(scope="module")
def llm(tiny_bundle):
    with LLM(tiny_bundle, num_blocks=64, max_tokens=12) as llm:
        yield llm


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs a command in this process, and returns its status and standard output."""
    # `serve` would send the whole process's log to this test's stream, which closes after it.
    monkeypatch.setattr("hloserve.cli.serve_command.log_for_an_operator", lambda *_: None)

    def run(*arguments):
        status = launch(list(map(str, arguments)))
        return status, capsys.readouterr().out

    return run
