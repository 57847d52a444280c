"""What users stored with a release opens in every later one. Never regenerate these folders.

Each has a bundle, the KV that a server saved for one prompt, and the answer to that prompt, which
float32 transformers gave for the bundle's checkpoint. Version 1's uses every marked op that it had;
version 2 has one for each kind of cache.
"""

import json
import shutil
from pathlib import Path

import pytest

from hloserve import LLM, SamplingParams


@pytest.mark.parametrize("name", ["1", "2/windowed", "2/state", "2/latent"])
@pytest.mark.parametrize("with_saved_kv", [False, True])
def test_a_stored_bundle_and_its_saved_kv_still_serve(tmp_path, name, with_saved_kv):
    stored = shutil.copytree(Path(__file__).parent / f"version_{name}", tmp_path / "stored")
    expected = json.loads((stored / "expected.json").read_text())
    options = {"kv_cache_dir": stored / "kv"} if with_saved_kv else {}
    params = SamplingParams(max_tokens=len(expected["token_ids"]), temperature=0, logprobs=0)
    with LLM(str(stored / "bundle"), platform="cpu", **options) as llm:
        (result,) = llm.generate(expected["prompt"], params)
    assert result.cached_tokens == (64 if with_saved_kv else 0)
    assert list(result.token_ids) == expected["token_ids"]
    assert [each.logprob for each in result.logprobs] == pytest.approx(
        expected["logprobs"], abs=0.01
    )
