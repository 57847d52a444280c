import pytest

from tests.serving.processes import Server


@pytest.fixture(scope="session")
def server(scripted_bundle):
    """Its steps are small, so that prompts are split; its pool holds 2,048 tokens or more."""
    flags = ["--max_num_batched_tokens=64", "--max_num_seqs=16", "--max_num_queued_reqs=128"]
    with Server(scripted_bundle, "--num_blocks=128", *flags) as server:
        yield server
