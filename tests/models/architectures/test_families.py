"""Every family is as accurate, keeps its bits, and can be quantised. Run with -s to see errors."""

import json
from dataclasses import replace

import numpy as np
import pytest

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import CacheKind
from hloserve.hlo_tools.options import SessionOptions
from hloserve.models import Batch, State, resolve
from hloserve.models.architectures import architectures
from hloserve.models.caches import pool_types
from hloserve.models.layers.context import Context
from hloserve.models.layers.rope import LongRope
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime import Engine, EngineOptions, Session
from tests.checkpoints import write_json
from tests.families import FAMILIES, config_of, reference_class, write_published
from tests.runtime.engines import bits, one, prompt, request, wait_until_drained

MAX_ERROR = 0.005
OPTIONS = SessionOptions(max_num_batched_tokens=32, max_num_seqs=4, num_blocks=700)
PLAIN = EngineOptions(enable_prefix_caching=False, speculative="off")
CROWD = [request(prompt(n, n), 12, temperature=0) for n in (1, 31, 33, 200)]
CROWD += [request(prompt(200, 200)[:150] + [7] * 20, 40, n=2, logit_bias={7: 30, 8: 30})]
LONG = request(prompt(4000), 8, temperature=0)
SCORED = request(prompt(100), 0, prompt_logprobs=0)


def mean_error(outputs, requests, checkpoint):
    """Of the chosen tokens' log-probabilities, for the worst of the requests."""
    import torch

    fields = json.loads((checkpoint / "config.json").read_text())
    attention = "eager" if fields.get("attn_logit_softcapping") else None  # the default has no cap
    model = reference_class(fields).from_pretrained(
        checkpoint, dtype=torch.float32, attn_implementation=attention
    )
    errors = []
    for each, (output, *_) in zip(requests, outputs, strict=True):
        tokens = list(output.token_ids)
        with torch.no_grad():
            ids = torch.tensor([[*each.prompt_token_ids, *tokens[:-1]]])
            logprobs = model(ids, use_cache=False).logits[0, -len(tokens) :].log_softmax(-1).numpy()
        ours = [scored.logprob for scored in output.logprobs]
        errors.append(np.abs(ours - logprobs[range(len(tokens)), tokens]).mean())
    print(f"mean error {np.mean(errors):.5f}, worst request {np.max(errors):.5f}")
    return np.max(errors)


def test_every_model_type_has_a_form():
    configs = list(map(config_of, FAMILIES))
    tested = {c["model_type"] for c in (*configs, *(c.get("text_config", c) for c in configs))}
    assert tested == {
        name for each in architectures().values() for name in (*each.names, *each.wrappers)
    }


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_family_is_accurate_keeps_its_bits_and_quantises(tmp_path, eager_drafts, family):
    checkpoint = write_published(tmp_path, family)
    bundle = resolve_bundle(str(checkpoint))
    with Session(bundle, OPTIONS) as session:
        assert session.same_bits
        may_drift = "state" in session.config.cache_kinds or "kv_lora_rank" in FAMILIES[family]
        requests = [*CROWD, LONG] if may_drift else CROWD
        with Engine(session, PLAIN) as engine:
            alone = [engine.generate([each])[0] for each in requests]
        assert mean_error(alone, requests, checkpoint) <= MAX_ERROR
        expected = list(map(bits, alone[: len(CROWD)]))
        drafting = EngineOptions(speculative="ngram", kv_cache_dir=tmp_path / "kv")
        for is_restart in (False, True):
            with Engine(session, drafting) as engine:
                for _ in range(2):
                    assert list(map(bits, engine.generate(CROWD))) == expected
                exact = one(engine, SCORED)
                wait_until_drained(engine)
                stats = engine.stats()
            assert stats.cached_tokens > 400 and stats.accepted_draft_tokens
            assert is_restart == bool(stats.kv_tier_tokens)

    with (
        Session(bundle, replace(OPTIONS, quantization="int8")) as session,
        Engine(session, PLAIN) as engine,
    ):
        quantised = one(engine, SCORED)
    pairs = zip(exact.prompt_logprobs, quantised.prompt_logprobs, strict=True)
    assert 0 < np.median([abs(a.logprob - b.logprob) for a, b in pairs]) < 0.15


@pytest.mark.slow
def test_a_longer_max_model_len_takes_longropes_long_factors_and_other_saved_kv(tmp_path):
    checkpoint, requests = write_published(tmp_path, "phi3"), [request(prompt(1100), 8)]
    bundle = resolve_bundle(str(checkpoint))
    with (
        Session(bundle, OPTIONS) as short,
        Session(bundle, replace(OPTIONS, max_model_len=1200)) as long,
    ):
        assert short.config.max_model_len == 1024 and short.fingerprint != long.fingerprint
        with Engine(long) as engine:
            assert mean_error(engine.generate(requests), requests, checkpoint) <= MAX_ERROR


@pytest.mark.parametrize(("pages", "angle"), [(4, 1), (5, 0.25)])
def test_longrope_counts_blocks_and_not_the_rows_of_a_state(pages, angle):
    factors = {"short_factor": [1], "long_factor": [4], "factor": 1}
    rope = LongRope(original_max_position_embeddings=4 * 32, **factors)
    pools = pool_types([State((2, 8)), (1, 2)], dict.fromkeys(CacheKind, 1), 32)
    batch = Batch(None, np.int32([1]), None, None, np.zeros((1, pages)), None, None)
    table = Context(batch, pools).table(rope, 2)
    np.testing.assert_allclose(table.ravel(), [np.cos(angle), np.sin(angle)], atol=1e-6)


@pytest.mark.slow
def test_a_multimodal_checkpoint_says_that_images_are_off(tmp_path, caplog):
    resolve._report_images.cache_clear()
    with caplog.at_level("INFO"):
        resolve_bundle(str(write_published(tmp_path, "gemma3")))
    assert "Images are off" in caplog.text


def test_an_unknown_model_type_is_refused_before_any_export(tmp_path, caplog):
    write_json(tmp_path / "config.json", {"model_type": "opt"})
    with (
        caplog.at_level("INFO"),
        pytest.raises(HloserveError, match=r"'opt'.*\n.* gemma4, .* phi3, "),
    ):
        resolve_bundle(str(tmp_path))
    assert "Exporting" not in caplog.text


@pytest.mark.slow
def test_a_fused_tensor_of_the_wrong_size_is_refused_by_name(tmp_path):
    write_published(tmp_path, "phi3")
    write_json(tmp_path / "config.json", config_of("phi3", num_key_value_heads=3))
    with pytest.raises(HloserveError, match=r"qkv_proj.weight in .* does not fit its config"):
        resolve_bundle(str(tmp_path))
