import pytest

from hloserve import LLM
from hloserve.models.resolve import resolve_bundle
from hloserve.serving.text.tokenizer import Tokenizer
from tests.encoders import export_own
from tests.serving.scripted import write_scripted_checkpoint
from tests.towers import write_bundle


@pytest.fixture(scope="session")
def tokenizer(tiny_checkpoint):
    return Tokenizer(tiny_checkpoint)


@pytest.fixture(scope="session")
def scripted_bundle(tmp_path_factory, cache_dir):
    return resolve_bundle(str(write_scripted_checkpoint(tmp_path_factory.mktemp("scripted"))))


@pytest.fixture(scope="session")
def tower_bundle(tmp_path_factory):
    return write_bundle(tmp_path_factory.mktemp("tower"), "idefics3")


@pytest.fixture(scope="session")
def embedder_bundle(tmp_path_factory):
    return export_own(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="session")
def llm(scripted_bundle):
    with LLM(scripted_bundle, num_blocks=256) as llm:
        yield llm
