"""Fixtures for all folders. No test may change the files of a session-wide one."""

import gc
import os
import sys

import pytest

from hloserve.models.resolve import resolve_bundle
from tests.checkpoints import write_checkpoint
from tests.quick_jit import NO_LLVM_PASSES, compile_sessions_with

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The repository's root is on the path, and transformers would take kernels/ for its own plug-in.
sys.modules["kernels"] = None
os.environ["USE_HUB_KERNELS"] = "0"
# torch's threads spin as they wait for each other, which on a busy machine is most of their time.
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_finish():
    """Otherwise each full collection of garbage walks all that the tests import."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory):
    """Keeps tests, and the processes they start, out of the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HLOSERVE_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """A random two-layer Qwen3 with a context of 1,024 tokens."""
    return write_checkpoint(tmp_path_factory.mktemp("checkpoint") / "tiny")


@pytest.fixture(scope="session")
def tiny_bundle(tiny_checkpoint, cache_dir):
    return resolve_bundle(str(tiny_checkpoint))


@pytest.fixture(scope="session")
def smol_bundle(cache_dir):
    """The real SmolLM2-135M-Instruct. It downloads, so tests that use it are marked slow."""
    return resolve_bundle(SMOL)


@pytest.fixture
def unoptimized_sessions(monkeypatch):
    """For programs that are compiled only to run a few steps. Their HLO is the same."""
    compile_sessions_with(monkeypatch, NO_LLVM_PASSES)


@pytest.fixture
def eager_drafts(monkeypatch):
    """Drafting follows measured times, and never pays for a tiny model. Here it always does."""
    from hloserve.runtime.speculation import speculator

    monkeypatch.setattr(speculator, "FIRST_ALLOWANCE", 1e9)
    monkeypatch.setattr(speculator, "MAX_ALLOWANCE", 1e9)
    monkeypatch.setattr(
        speculator.Speculator, "_gain", lambda self, expected, _: 1e9 * (expected - 0.1)
    )
