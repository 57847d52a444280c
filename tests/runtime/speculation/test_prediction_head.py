"""Multi-token prediction heads, on checkpoints as their publishers save them."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.options import SessionOptions
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime import Engine, EngineOptions, Session
from hloserve.runtime.execution.batch import BatchRow
from tests.families import random_weight, reference_class, write_published
from tests.models.greedy import log_softmax
from tests.runtime.engines import bits, prompt, request

OPTIONS = SessionOptions(num_blocks=64, max_num_seqs=8, max_num_batched_tokens=128)
# Where the last layer is saved, and then the head's layer, its three norms and its projection.
QWEN = [
    "mtp.layers.0.",
    "mtp.pre_fc_norm_embedding",
    "mtp.pre_fc_norm_hidden",
    "mtp.norm",
    "mtp.fc",
]
DEEPSEEK = [
    f"model.layers.2.{name}" for name in ("", "enorm", "hnorm", "shared_head.norm", "eh_proj")
]
NAMES = {
    "qwen3_5_moe": ("model.language_model.layers.1.", *QWEN),
    "glm4_moe_lite": ("model.layers.1.", *DEEPSEEK),
}


def add_head(checkpoint, family, edit=lambda weights: None):
    """Its layer is a copy of the last. Returns its norms' and its projection's weights."""
    (last, layer, *names), rng = NAMES[family], np.random.default_rng(1)
    weights = load_file(checkpoint / "model.safetensors")
    weights |= {
        name.replace(last, layer): w for name, w in weights.items() if name.startswith(last)
    }
    for name, shape in zip(names, [(72,)] * 3 + [(72, 144)], strict=True):
        weights[f"{name}.weight"] = random_weight(rng, f"{name}.weight", shape, 0).astype(
            np.float32
        )
    edit(weights)
    save_file(weights, checkpoint / "model.safetensors", {"format": "pt"})
    return [weights[f"{name}.weight"] for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("family", NAMES)
@pytest.mark.usefixtures("unoptimized_sessions")
def test_the_heads_logits_match_transformers_layers(tmp_path, family):
    import torch

    checkpoint, tokens = write_published(tmp_path, family), prompt(61)
    fields = json.loads((checkpoint / "config.json").read_text())
    model = reference_class(fields).from_pretrained(checkpoint, dtype=torch.float32)
    *norms, projection = map(torch.tensor, add_head(checkpoint, family))
    decoder, ids = model.get_decoder(), torch.tensor([tokens])

    def normed(index, x):
        decoder.norm.weight.copy_(norms[index])
        return decoder.norm(x)

    with torch.no_grad():
        hidden = decoder(ids[:, :-1], use_cache=False).last_hidden_state
        x = (
            torch.cat([normed(0, decoder.embed_tokens(ids[:, 1:])), normed(1, hidden)], -1)
            @ projection.T
        )
        decoder.layers[0].forward = lambda x, *_, **__: x  # which leaves the last layer alone
        normed(2, x)
        expected = model.lm_head(decoder(inputs_embeds=x, use_cache=False).last_hidden_state)[0]

    bundle = resolve_bundle(str(checkpoint))
    options = replace(OPTIONS, role="prefill")  # which compiles one shape
    with Session(bundle, options) as session, Session(bundle, options, draft=True) as head:
        session.run([BatchRow(tokens[:-1], 0, [0, 1], 0)])
        row = BatchRow(tokens[1:], 0, [0, 1], 60, input_embeds=np.array(session.hidden[:60]))
        actual = np.array(head.run([row])[:60])
    assert np.abs(log_softmax(actual) - log_softmax(expected.numpy())).mean() < 0.005


def make_the_head_right(weights):
    """A token then follows from the one before, but for a little noise that the head cannot see."""
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight", "down_proj")):
            weights[name] = (weight * (0 if name.startswith("mtp") else 0.004)).astype(weight.dtype)
    weights["mtp.pre_fc_norm_embedding.weight"] *= 0
    weights["mtp.fc.weight"] = np.eye(72, 144, dtype=np.float32)
    weights["mtp.norm.weight"] = weights["model.language_model.norm.weight"]


@pytest.mark.slow
def test_a_good_head_is_mostly_accepted_and_changes_no_bit(tmp_path, eager_drafts):
    checkpoint = write_published(tmp_path, "qwen3_5_moe")
    add_head(checkpoint, "qwen3_5_moe", make_the_head_right)
    requests = [request(prompt(n, n), 80, temperature=n % 2) for n in (1, 2, 70, 71, 400, 401)]
    with Session(resolve_bundle(str(checkpoint)), OPTIONS) as session:
        with Engine(session, EngineOptions(speculative="off")) as engine:
            expected = list(map(bits, engine.generate(requests)))
        with Engine(session, EngineOptions(speculative="mtp", num_speculative_tokens=3)) as engine:
            assert [bits(engine.generate([each])[0]) for each in requests] == expected
            stats = engine.stats()
            assert 0.7 * stats.draft_tokens < stats.accepted_draft_tokens < stats.draft_tokens
            assert stats.accepted_draft_tokens > 0.6 * stats.generated_tokens
        with Engine(session) as engine:
            assert list(map(bits, engine.generate(requests))) == expected
            assert engine.stats().accepted_draft_tokens > 50


def test_mtp_is_refused_for_a_model_with_no_head(roomy_session):
    with pytest.raises(HloserveError, match="no multi-token prediction head"):
        Engine(roomy_session, EngineOptions(speculative="mtp"))
