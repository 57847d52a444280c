"""When the 4-bit copy is added, and when it is not."""

import logging
import threading

import pytest

from hloserve.common import machine
from hloserve.common.errors import HloserveError
from hloserve.hlo_tools import SessionOptions
from hloserve.runtime import Engine, EngineOptions, Session
from hloserve.runtime.speculation import self_draft
from tests.runtime.engines import bits, one, prompt, request, wait_until


@pytest.fixture
def session(tiny_bundle, monkeypatch):
    """Taken for a model that is large enough, by an engine that is never idle for long."""
    monkeypatch.setattr(self_draft, "MIN_WEIGHT_BYTES", 0)
    monkeypatch.setattr(self_draft, "IDLE_S", 60)
    with Session(tiny_bundle, SessionOptions(num_blocks=32, max_num_batched_tokens=32)) as session:
        yield session


def test_a_short_run_makes_no_copy_and_a_long_one_does(session, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HLOSERVE_CACHE_DIR", str(tmp_path))
    with Engine(session) as engine:
        first = one(engine, request(prompt(5), 50))
    assert session.loaded_copy_bytes is None and not list(tmp_path.glob("*/*"))

    with caplog.at_level(logging.INFO), Engine(session) as engine:
        wait_until(lambda: one(engine, request(prompt(5), 300)) and session.loaded_copy_bytes)
        assert bits([one(engine, request(prompt(5), 50))]) == bits([first])
    assert "Drafting from a 4-bit copy" in caplog.text
    assert list(tmp_path.glob("weights/*/0.bin"))


def test_an_idle_engine_makes_the_copy(session, monkeypatch):
    monkeypatch.setattr(self_draft, "IDLE_S", 0.01)
    with Engine(session) as engine:
        engine.wait_for_drafts()
    assert 0 < session.loaded_copy_bytes < session.weight_bytes


def test_only_a_copy_that_the_cache_lacks_is_a_miss(session, tmp_path, monkeypatch):
    monkeypatch.setenv("HLOSERVE_CACHE_DIR", str(tmp_path))
    misses = []
    session.load_copy(on_miss=lambda: misses.append("first"))
    with Session(session.bundle, session.options) as second:
        second.load_copy(on_miss=lambda: misses.append("second"))
    assert misses == ["first"]


def test_an_engine_that_fails_to_start_makes_no_copy(session, tmp_path):
    (tmp_path / "file").touch()
    before = set(threading.enumerate())
    with pytest.raises(HloserveError, match="kv_cache_dir"):
        Engine(session, EngineOptions(kv_cache_dir=tmp_path / "file"))
    assert set(threading.enumerate()) <= before


def test_no_copy_is_added_without_the_memory_for_it(session, monkeypatch, caplog):
    monkeypatch.setattr(self_draft, "IDLE_S", 0)
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: session.copy_bytes)
    with caplog.at_level(logging.INFO), Engine(session) as engine:
        engine.wait_for_drafts()
    assert session.loaded_copy_bytes is None and "too little memory" in caplog.text


def test_a_copy_that_cannot_be_stored_costs_only_a_warning(session, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HLOSERVE_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setattr(self_draft, "IDLE_S", 0)
    with Engine(session) as engine:
        engine.wait_for_drafts()
        assert one(engine, request([1])).finish_reason == "length"
    assert "Not drafting from a 4-bit copy: cannot cache" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "int4", "calibration": "none"}, "already have 4 bits"),
        ({"disable_passes": ("compile_rows",)}, "same_bits"),
    ],
)
def test_a_copy_that_was_asked_for_is_refused_by_name(tiny_bundle, options, message):
    with Session(tiny_bundle, SessionOptions(max_num_batched_tokens=2, **options)) as session:
        with pytest.raises(HloserveError, match=f"speculative is self, but .*{message}"):
            Engine(session, EngineOptions(speculative="self"))
        Engine(session).close()
