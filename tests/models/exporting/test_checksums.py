"""Damage to a bundle is an error that names the file, or a new export if it is in the cache."""

import json
import shutil
from dataclasses import replace

import pytest

from hloserve import LLM, HloserveError, SamplingParams
from hloserve.common.cache import ArtifactCache
from hloserve.hlo_tools import SessionOptions, load_program
from hloserve.hlo_tools.bundle import WeightsFile
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime import Session
from tests.checkpoints import write_checkpoint
from tests.damage import flip_bit

ONE_SHAPE = SessionOptions(num_blocks=64, max_num_batched_tokens=8, role="prefill")
PARAMS = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)


@pytest.fixture
def bundle(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle, tmp_path / "bundle")


def reply(model, **options):
    with LLM(model, num_blocks=64, **options) as llm:
        return llm.generate("Hi", PARAMS)[0].token_ids


@pytest.mark.parametrize(
    "disabled", [(), pytest.param(("lower_to_kernels",), marks=pytest.mark.slow)]
)
def test_flipped_bit_in_a_weight_is_named(bundle, unoptimized_sessions, disabled):
    flip_bit(bundle / "weights.safetensors")
    with pytest.raises(HloserveError, match=r"weights.safetensors is damaged: layers\.\d\.\w+"):
        Session(bundle, replace(ONE_SHAPE, disable_passes=disabled))


def test_flipped_bit_in_the_program_is_named(bundle):
    flip_bit(bundle / "program.mlirbc")
    with pytest.raises(HloserveError, match=r"program\.mlirbc is damaged"):
        load_program(bundle)


def test_flipped_bit_that_leaves_the_header_valid_is_named(bundle):
    path = bundle / "weights.safetensors"
    flip_bit(path, path.read_bytes().index(b"q_proj"))
    with pytest.raises(HloserveError, match=r"weights\.safetensors is damaged"):
        load_program(bundle)


def test_weights_may_be_changed_once_the_checksums_are_removed(bundle):
    flip_bit(bundle / "weights.safetensors", -2)
    (bundle / "manifest.json").write_text('{"format_version": 1}')
    assert len(dict(load_program(bundle).weights)) == 24


def test_warm_start_reads_none_of_the_bundles_weights(tiny_bundle, monkeypatch):
    cold = reply(tiny_bundle)
    monkeypatch.setattr(WeightsFile, "__getitem__", lambda _, name: pytest.fail(f"read {name}"))
    assert reply(tiny_bundle) == cold


def test_edited_text_file_takes_effect_and_is_reported(bundle, tiny_bundle, caplog):
    (bundle / "generation_config.json").write_text('{"max_new_tokens": 3}')
    with LLM(bundle, num_blocks=64) as llm:
        (result,) = llm.generate("Hi", SamplingParams(temperature=0, ignore_eos=True))
    assert result.token_ids == reply(tiny_bundle)[:3]
    assert "generation_config.json has changed since the export" in caplog.text


@pytest.mark.slow
def test_flipped_bit_in_the_cache_is_exported_again(tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("HLOSERVE_CACHE_DIR", str(tmp_path))
    bundle = resolve_bundle(str(tiny_checkpoint))
    for name, offset in {
        "program.mlirbc": None,
        "tokenizer.json": None,
        "manifest.json": 0,
    }.items():
        whole = (bundle / name).read_bytes()
        flip_bit(bundle / name, offset)
        assert (resolve_bundle(str(tiny_checkpoint)) / name).read_bytes() == whole, name


def test_manifest_states_the_format_version_and_covers_every_file(tiny_bundle):
    manifest = json.loads((tiny_bundle / "manifest.json").read_text())
    assert manifest["format_version"] == 2
    names = {path.name for path in tiny_bundle.iterdir()}
    assert set(manifest["checksums"]["files"]) == names - {"manifest.json"}


@pytest.mark.slow
def test_cached_weights_of_a_model_and_its_draft_are_exported_again(
    tiny_checkpoint, tiny_bundle, tmp_path, monkeypatch
):
    expected, draft = reply(tiny_bundle), write_checkpoint(tmp_path / "draft", seed=1)
    monkeypatch.setenv("HLOSERVE_CACHE_DIR", str(tmp_path / "cache"))
    paths = [resolve_bundle(str(m)) / "weights.safetensors" for m in (tiny_checkpoint, draft)]
    whole = [path.read_bytes() for path in paths]
    for path in paths:
        flip_bit(path)
    assert reply(tiny_checkpoint, draft_model=draft) == expected
    assert [path.read_bytes() for path in paths] == whole


@pytest.mark.slow
def test_an_llm_holds_what_it_uses_until_it_closes(tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("HLOSERVE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("HLOSERVE_CACHE_MAX_GB", "0")
    cache = ArtifactCache()
    with LLM(tiny_checkpoint, num_blocks=64):
        cache.clear()
        assert {entry.kind for entry in cache.entries()} == {"bundles", "programs", "weights"}
    cache.clear()
    assert cache.entries() == []
