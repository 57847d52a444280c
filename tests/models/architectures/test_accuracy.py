"""Every family and form, against transformers in float32. Run with -s to see the errors."""

import numpy as np
import pytest

from hloserve.models.checkpoints.hub import download_checkpoint
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime.execution.session import Session
from tests.checkpoints import shard_weights, write_checkpoint
from tests.conftest import SMOL
from tests.models.greedy import OPTIONS, greedy

pytestmark = pytest.mark.slow

LENGTHS = (1, 2, 31, 32, 33, 200, 700)
NEW_TOKENS = 8
MAX_ERROR = 0.005
STRETCH = {"factor": 8.0, "original_max_position_embeddings": 128}
YARN = STRETCH | {"rope_type": "yarn"}
LLAMA3 = STRETCH | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 40}
FORMS = {
    "llama_f32": ("llama", {"torch_dtype": "float32", "num_key_value_heads": 4}),
    "llama_llama3_rope_tied": ("llama", {"rope_scaling": LLAMA3, "tie_word_embeddings": True}),
    "llama_biases_gelu_linear_rope": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "hidden_act": "gelu_pytorch_tanh",
            "rope_scaling": {"type": "linear", "factor": 2.0},
        },
    ),
    "qwen2_f16_sharded": ("qwen2", {"torch_dtype": "float16"}),
    "qwen2_window_yarn": ("qwen2", WINDOW | {"max_window_layers": 1, "rope_scaling": YARN}),
    "qwen3_biases_layer_types_tuned_yarn": (
        "qwen3",
        WINDOW
        | {
            "attention_bias": True,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": YARN
            | {"beta_fast": 8.0, "mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False},
        },
    ),
    "moe_exact_gelu": ("qwen3_moe", {"hidden_act": "gelu", "mlp_only_layers": [0]}),
    "moe_mixed_window_unnormalised_sharded": (
        "qwen3_moe",
        WINDOW
        | {
            "num_hidden_layers": 4,
            "decoder_sparse_step": 2,
            "mlp_only_layers": [3],
            "norm_topk_prob": False,
        },
    ),
}


def mean_error(bundle, checkpoint, prompts):
    """The mean error of the greedy tokens' log-probabilities, for the worst of the prompts."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    errors = []
    with Session(bundle, OPTIONS) as session, torch.no_grad():
        for prompt in prompts:
            tokens, logprobs = greedy(session, prompt, NEW_TOKENS)
            logits = model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=NEW_TOKENS).logits
            difference = logprobs - logits[0].log_softmax(-1).numpy()
            errors.append(np.abs(difference[range(NEW_TOKENS), tokens]).mean())
    print(f"mean error {np.mean(errors):.5f}, worst prompt {np.max(errors):.5f}")
    return np.max(errors)


def random_prompts(lengths=LENGTHS):
    random = np.random.default_rng(0)
    return [random.integers(0, 256, length).tolist() for length in lengths]


def test_real_smollm2_matches_transformers(smol_bundle):
    from tokenizers import Tokenizer

    days = (f"On day {day} the ship sailed {day * 7 % 23} miles to the west." for day in range(60))
    ids = Tokenizer.from_file(str(smol_bundle / "tokenizer.json")).encode(" ".join(days)).ids
    assert len(ids) >= max(LENGTHS)
    prompts = [ids[:length] for length in LENGTHS]
    assert mean_error(smol_bundle, download_checkpoint(SMOL), prompts) <= MAX_ERROR


def test_random_qwen3_matches_transformers(tiny_bundle, tiny_checkpoint):
    assert mean_error(tiny_bundle, tiny_checkpoint, random_prompts()) <= MAX_ERROR


@pytest.mark.parametrize("form", FORMS)
def test_family_and_form_match_transformers(tmp_path, form):
    family, fields = FORMS[form]
    checkpoint = write_checkpoint(tmp_path, family, **fields)
    if form.endswith("sharded"):
        shard_weights(checkpoint)
    assert mean_error(resolve_bundle(str(checkpoint)), checkpoint, random_prompts()) <= MAX_ERROR


@pytest.mark.parametrize("slip", [{"rope_theta": 40_000.0}, WINDOW | {"max_window_layers": 1}])
def test_the_measure_catches_a_slightly_wrong_model(tmp_path, tiny_bundle, slip):
    assert mean_error(tiny_bundle, write_checkpoint(tmp_path, **slip), random_prompts([700])) > 0.04


def test_real_gpt2_matches_transformers():
    checkpoint = download_checkpoint("openai-community/gpt2")
    prompts = random_prompts([1, 33, 100])
    assert mean_error(resolve_bundle(str(checkpoint)), checkpoint, prompts) <= MAX_ERROR
