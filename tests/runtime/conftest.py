import pytest

from hloserve.hlo_tools.options import SessionOptions
from hloserve.runtime import Session
from tests.runtime.devices import start_process


@pytest.fixture(scope="session")
def roomy_session(tiny_bundle):
    with Session(tiny_bundle, SessionOptions(num_blocks=256, max_num_seqs=17)) as session:
        yield session


@pytest.fixture(scope="session")
def tight_session(tiny_bundle):
    """Too few blocks for a crowd, short chunks and one thread."""
    options = SessionOptions(
        num_blocks=5, max_num_seqs=4, max_num_batched_tokens=13, max_tokens=5, threads=1
    )
    with Session(tiny_bundle, options) as session:
        yield session


@pytest.fixture(scope="package")
def on_devices(cache_dir):
    """Calls a test module's function in a process that has four devices."""
    with start_process(4) as process:
        yield lambda function, *arguments, **options: process.submit(
            function, *arguments, **options
        ).result()
