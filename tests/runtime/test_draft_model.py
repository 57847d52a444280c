import pytest

from hloserve.hlo_tools.errors import HloserveError
from hloserve.hlo_tools.options import SessionOptions
from hloserve.runtime import Engine, EngineOptions, Session, machine, sizing
from hloserve.runtime.draft_model import MAX_BLOCKS, draft_bytes


def test_the_models_pool_may_not_take_the_drafts_memory(tiny_bundle, roomy_session, monkeypatch):
    """The draft is the model itself, and there is memory for exactly two such."""
    needed = draft_bytes(tiny_bundle)
    assert needed > MAX_BLOCKS * sum(roomy_session.config.slice_byte_size)
    free = 2 * needed + sizing.WORKING_BYTES["cpu"]
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: free)
    with pytest.raises(HloserveError, match=f"holds {MAX_BLOCKS}; lower --num_blocks"):
        Session(tiny_bundle, SessionOptions(num_blocks=MAX_BLOCKS + 1), reserved_bytes=needed)


def test_a_draft_that_does_not_fit_is_refused_by_name(tiny_bundle, roomy_session, monkeypatch):
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: 1 << 20)
    with pytest.raises(HloserveError, match=r"draft_model cannot be loaded.*memory"):
        Engine(roomy_session, EngineOptions(draft_model=tiny_bundle))
