"""Models split over host devices. A function given to `on_devices` runs in another process."""

import os
from unittest import mock

import numpy as np
import pytest

from hloserve import LLM, SamplingParams
from hloserve.hlo_tools import SessionOptions, load_program, mlir
from hloserve.hlo_tools.session_config import SessionConfig
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime.execution import sizing
from hloserve.runtime.execution.batch import BatchRow
from hloserve.runtime.execution.compiler import Compiler
from hloserve.runtime.execution.session import Session
from tests.checkpoints import write_checkpoint
from tests.encoders import MEAN, write_modules
from tests.families import FAMILIES, write_family
from tests.gguf_files import write_pair
from tests.models.encoders.test_encoders import DECODER, MODERN, TEXTS, saved
from tests.models.greedy import greedy
from tests.serving.test_adapters import FIRST, FIRST_TERMS, write_adapter

PROMPT = list(range(30, 100))
HEADS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "hidden_size": 256,
    "intermediate_size": 512,
}


def report(bundle, count):
    options = {"max_num_batched_tokens": 40, "num_blocks": 8, "role": "prefill"}
    with Session(bundle, SessionOptions(tensor_parallel_size=count, **options)) as session:
        tokens, logprobs = greedy(session, PROMPT, 6)
        cache = session.kv_cache
        shards = cache.step(
            lambda pools: (pools, [s.data.nbytes for s in pools[0].addressable_shards])
        )
        step = np.array(session.run([BatchRow([7], 64, [2, 1, 3], 1)]))[0]
        cache.copy_from_host([5], cache.copy_to_host([2]).result()).result()
        cache.enable_transfers("a secret that is long enough", "127.0.0.1:0")
        cache.start_read(cache.register_read([1]), [6]).result()
        moved = np.array(session.run([BatchRow([7], 64, [5, 6, 4], 1)]))[0]
        with Session(bundle, SessionOptions(**options)) as single:
            return {
                "tokens": tokens,
                "logprobs": logprobs[range(6), tokens].tolist(),
                "pool_shares": [size / (8 * session.config.slice_byte_size[0]) for size in shards],
                "weight_share": session.weight_bytes / count / single.weight_bytes,
                "blocks_move": bool((step == moved).all()),
            }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "family", "fields"),
    [
        (2, "qwen3_moe", {"moe_intermediate_size": 128}),
        (4, "llama", {"attention_bias": True, "mlp_bias": True}),
    ],
)
def test_sharded_output_matches_transformers_and_each_device_holds_its_share(
    on_devices, tmp_path, count, family, fields
):
    import torch
    from transformers import AutoModelForCausalLM

    checkpoint = write_checkpoint(tmp_path, family, **HEADS, **fields)
    found = on_devices(report, resolve_bundle(str(checkpoint)), count)

    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    logits = model(torch.tensor([PROMPT + found["tokens"][:-1]])).logits[0, -6:].detach()
    expected = logits.log_softmax(-1)[range(6), found["tokens"]].numpy()
    assert np.abs(expected - found["logprobs"]).mean() < 0.02
    assert found["pool_shares"] == [1 / count] * count
    assert found["weight_share"] < 1.2 / count
    assert found["blocks_move"]


def largest_difference(bundle):
    options, logprobs = {"max_num_batched_tokens": 40, "num_blocks": 8, "role": "prefill"}, []
    for count in (1, 2):
        with Session(bundle, SessionOptions(tensor_parallel_size=count, **options)) as session:
            logprobs.append(greedy(session, PROMPT, 3)[1])
    return np.abs(logprobs[0] - logprobs[1]).max()


# The logits are one. The others are the inputs of convolutions, and Gemma's for each layer.
GATHERS = {"gemma4": 2, "gpt_oss": 1, "deepseek_v3": 1, "qwen3_next": 2}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES if os.environ.get("ALL_CASES") else GATHERS)
def test_each_kind_of_layer_splits_and_gathers_little(on_devices, tmp_path, family):
    bundle = write_family(tmp_path, family)
    assert on_devices(largest_difference, bundle) < 2e-3
    if family in GATHERS:
        assert sharded_text(bundle).count("stablehlo.all_gather") == GATHERS[family]


@mock.patch.object(sizing, "smaller_steps", lambda *_: [])
def encode(folder, count):
    with LLM(folder, tensor_parallel_size=count, max_num_batched_tokens=200) as llm:
        if folder.name.endswith("Model"):
            return [each.embedding for each in llm.embed(TEXTS)]
        return [each.score for each in llm.score("why", TEXTS)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("BertModel", {}),
        ("Qwen3Model", DECODER),
        ("ModernBertForSequenceClassification", MODERN | {"num_labels": 1}),
    ],
)
def test_embedders_and_rerankers_split(on_devices, tmp_path, name, settings):
    saved(folder := tmp_path / name, name, **settings)
    if name.endswith("Model"):
        write_modules(folder, MEAN)
    whole, split = (on_devices(encode, folder, count) for count in (1, 2))
    np.testing.assert_allclose(split, whole, atol=1e-5)
    text = sharded_text(resolve_bundle(str(folder)))
    assert "all_gather" not in text and text.count("all_reduce") == 1 + 2 * 2


def score_with_adapter(model, adapter, count):
    """Split, it compiles two shapes. One of its steps holds both requests."""
    options = {"lora_modules": {"a": adapter}, "speculative": "off", "num_blocks": 8}
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    with LLM(model, tensor_parallel_size=count, max_num_batched_tokens=4, **options) as llm:
        results = llm.generate([list(range(11))] * 2, params, lora=[None, "a"])
    return np.array([[p.logprob for p in each.prompt_logprobs[1:]] for each in results])


@pytest.mark.slow
def test_adapters_split_with_their_linears_be_those_plain_or_quantised(on_devices, tmp_path):
    file, checkpoint = write_pair(tmp_path, "qwen3", {}, usual="Q8_0")
    write_adapter(adapter := tmp_path / "adapter", checkpoint, FIRST, FIRST_TERMS)
    for model, tolerance in ((checkpoint, 5e-3), (file, 0.1)):
        whole, split = (on_devices(score_with_adapter, model, adapter, count) for count in (1, 2))
        base, adapted = whole
        assert np.abs(split - whole).mean() < tolerance < np.abs(base - adapted).mean() / 3


def shard(bundle, count):
    """Runs the passes as far as `shard`."""
    program = load_program(bundle)
    options = SessionOptions(
        platform="cpu",
        threads=1,
        tensor_parallel_size=count,
        disable_passes=("store_kv_as_bits", "lower_to_kernels"),
    )
    return Compiler(program, options, SessionConfig.from_program(program, options)).rewrite()


def sharded_text(bundle):
    with mlir.context():
        return mlir.to_text(mlir.parse(shard(bundle, 2).bytecode))


def test_only_the_logits_are_gathered(tiny_bundle):
    text = sharded_text(tiny_bundle)
    (gather,) = (line for line in text.splitlines() if "all_gather" in line)
    assert gather.endswith("x272xf32>")
    assert text.count("all_reduce") == 1 + 2 * 2  # the embedding, then two a layer


def test_a_size_that_does_not_divide_the_heads_is_refused(tiny_bundle):
    with pytest.raises(
        ValueError, match="does not divide the model's 2 KV heads; choose one of 1, 2"
    ):
        shard(tiny_bundle, 3)


def test_more_devices_than_there_are_is_refused(tiny_bundle):
    with pytest.raises(ValueError, match="JAX_NUM_CPU_DEVICES=64"):
        Session(tiny_bundle, SessionOptions(platform="cpu", tensor_parallel_size=64))


def test_a_quantised_weight_is_cut_only_between_its_blocks(tmp_path):
    file, _ = write_pair(tmp_path, "qwen3", {"attn_output.weight": "Q4_0"}, num_hidden_layers=1)
    cut = shard(resolve_bundle(str(file)), 2).outcomes["shard"].weights
    assert {"layers.0.self_attn.o_proj.weight", "layers.0.mlp.up_proj.weight"} <= cut.keys()
    assert "layers.0.mlp.down_proj.weight" not in cut  # each of its rows is one block
