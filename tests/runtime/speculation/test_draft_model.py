import pytest

from hloserve.common import machine
from hloserve.common.errors import HloserveError
from hloserve.runtime import Engine, EngineOptions, Session
from hloserve.runtime.execution import sizing
from hloserve.runtime.speculation.draft_model import MAX_BLOCKS, draft_bytes


def test_the_models_pool_may_not_take_the_drafts_memory(tiny_bundle, roomy_session, monkeypatch):
    needed, block_bytes = draft_bytes(tiny_bundle), sum(roomy_session.config.slice_byte_size)
    assert needed > roomy_session.weight_bytes + MAX_BLOCKS * block_bytes
    free = sizing.WORKING_BYTES["cpu"] + needed + 256 * block_bytes
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: free)
    Session(tiny_bundle, roomy_session.options).close()
    with pytest.raises(HloserveError, match="needs 256 blocks"):
        Session(tiny_bundle, roomy_session.options, reserved_bytes=needed)


def test_a_draft_that_does_not_fit_is_refused_by_name(tiny_bundle, roomy_session, monkeypatch):
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: 1 << 20)
    with pytest.raises(HloserveError, match=r"draft_model cannot be loaded.*memory"):
        Engine(roomy_session, EngineOptions(draft_model=tiny_bundle))
