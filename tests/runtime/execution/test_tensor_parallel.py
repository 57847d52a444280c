"""The number of host devices is fixed when JAX starts, so each case runs in its own process."""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from hloserve import LLM, SamplingParams
from hloserve.hlo_tools import SessionOptions, load_program
from hloserve.hlo_tools.session_config import SessionConfig
from hloserve.models.resolve import resolve_bundle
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


def on_devices(count, function, *arguments, module=__name__):
    code = f"import json, {module} as t; print(json.dumps(t.{function}(*{arguments!r})))"
    environment = os.environ | {
        "JAX_NUM_CPU_DEVICES": str(count),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    return json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment))


def report(bundle, count):
    """Runs in the other process."""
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
    tmp_path, count, family, fields
):
    import torch
    from transformers import AutoModelForCausalLM

    checkpoint = write_checkpoint(tmp_path, family, **HEADS, **fields)
    found = on_devices(count, "report", str(resolve_bundle(str(checkpoint))), count)

    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    logits = model(torch.tensor([PROMPT + found["tokens"][:-1]])).logits[0, -6:].detach()
    expected = logits.log_softmax(-1)[range(6), found["tokens"]].numpy()
    assert np.abs(expected - found["logprobs"]).mean() < 0.02
    assert found["pool_shares"] == [1 / count] * count
    assert found["weight_share"] < 1.2 / count
    assert found["blocks_move"]


def compare(folder, family):
    """Runs in the other process."""
    bundle = write_family(Path(folder) / family, family)
    options, logprobs = {"max_num_batched_tokens": 40, "num_blocks": 8, "role": "prefill"}, []
    for count in (1, 2):
        with Session(bundle, SessionOptions(tensor_parallel_size=count, **options)) as session:
            logprobs.append(greedy(session, PROMPT, 3)[1])
    rewrite(bundle, 2, bundle / "dump")
    gathers = (bundle / "dump/03-shard.mlir").read_text().count("stablehlo.all_gather")
    return float(np.abs(logprobs[0] - logprobs[1]).max()), gathers


def compare_all(folder, families):
    return {family: compare(folder, family) for family in families}


@pytest.mark.slow
def test_each_kind_of_layer_splits_and_gathers_little(tmp_path):
    """ALL_CASES=1 tries every family."""
    # The logits are one. The others are the inputs of convolutions, and Gemma's for each layer.
    gathers = {"gemma4": 2, "gpt_oss": 1, "deepseek_v3": 1, "qwen3_next": 2}
    families = list(FAMILIES if os.environ.get("ALL_CASES") else gathers)
    found = on_devices(2, "compare_all", str(tmp_path), families)
    assert {family: error for family, (error, _) in found.items() if not error < 2e-3} == {}
    assert {family: found[family][1] for family in gathers} == gathers


def encode(folders):
    """Runs in the other process. Each model's outputs, on one device and then on two."""
    found = []
    for folder, count in product(folders, (1, 2)):
        with LLM(folder, tensor_parallel_size=count, max_num_batched_tokens=200) as llm:
            if folder.endswith("Model"):
                outputs = [list(map(float, each.embedding)) for each in llm.embed(TEXTS)]
            else:
                outputs = [each.score for each in llm.score("why", TEXTS)]
            found.append(outputs)
    return found


@pytest.mark.slow
def test_embedders_and_rerankers_split(tmp_path):
    models = {
        "BertModel": {},
        "Qwen3Model": DECODER,
        "ModernBertForSequenceClassification": MODERN | {"num_labels": 1},
    }
    for name, settings in models.items():
        saved(tmp_path / name, name, **settings)
        if name.endswith("Model"):
            write_modules(tmp_path / name, MEAN)
    found = on_devices(2, "encode", [str(tmp_path / name) for name in models])
    for name, whole, split in zip(models, found[::2], found[1::2], strict=True):
        np.testing.assert_allclose(split, whole, atol=1e-5)
        rewrite(resolve_bundle(str(tmp_path / name)), 2, tmp_path / "dump")
        text = (tmp_path / "dump/03-shard.mlir").read_text()
        assert "all_gather" not in text and text.count("all_reduce") == 1 + 2 * 2


def score_with_adapter(models, adapter):
    """Runs in the other process."""
    options = {"lora_modules": {"a": adapter}, "speculative": "off", "num_blocks": 8}
    params, found = SamplingParams(max_tokens=1, prompt_logprobs=0), []
    for model, count in product(models, (1, 2)):
        with LLM(model, tensor_parallel_size=count, max_num_batched_tokens=24, **options) as llm:
            results = llm.generate([list(range(10))] * 2, params, lora=[None, "a"])
        found.append([[p.logprob for p in each.prompt_logprobs[1:]] for each in results])
    return found


@pytest.mark.slow
def test_adapters_split_with_their_linears_be_those_plain_or_quantised(tmp_path):
    file, checkpoint = write_pair(tmp_path, "qwen3", {}, usual="Q8_0")
    write_adapter(tmp_path / "adapter", checkpoint, FIRST, FIRST_TERMS)
    models = [str(checkpoint), str(file)]
    found = np.array(on_devices(2, "score_with_adapter", models, str(tmp_path / "adapter")))
    for whole, split, tolerance in zip(found[::2], found[1::2], (5e-3, 0.1), strict=True):
        base, adapted = whole
        assert np.abs(split - whole).mean() < tolerance < np.abs(base - adapted).mean() / 3


def rewrite(bundle, count, dump=None):
    program, options = (
        load_program(bundle),
        SessionOptions(platform="cpu", threads=1, tensor_parallel_size=count),
    )
    return Compiler(program, options, SessionConfig.from_program(program, options)).rewrite(
        dump=dump
    )


def test_only_the_logits_are_gathered(tiny_bundle, tmp_path):
    rewrite(tiny_bundle, 2, tmp_path)
    text = (tmp_path / "03-shard.mlir").read_text()
    (gather,) = (line for line in text.splitlines() if "all_gather" in line)
    assert gather.endswith("x272xf32>")
    assert text.count("all_reduce") == 1 + 2 * 2  # the embedding, then two a layer


def test_a_size_that_does_not_divide_the_heads_is_refused(tiny_bundle):
    with pytest.raises(
        ValueError, match="does not divide the model's 2 KV heads; choose one of 1, 2"
    ):
        rewrite(tiny_bundle, 3)


def test_more_devices_than_there_are_is_refused(tiny_bundle):
    with pytest.raises(ValueError, match="JAX_NUM_CPU_DEVICES=64"):
        Session(tiny_bundle, SessionOptions(platform="cpu", tensor_parallel_size=64))


def test_a_quantised_weight_is_cut_only_between_its_blocks(tmp_path):
    file, _ = write_pair(tmp_path, "qwen3", {"attn_output.weight": "Q4_0"}, num_hidden_layers=1)
    program = load_program(resolve_bundle(str(file)))
    options = SessionOptions(platform="cpu", threads=1, tensor_parallel_size=2, num_blocks=8)
    compiler = Compiler(program, options, SessionConfig.from_program(program, options))
    cut = compiler.rewrite().outcomes["shard"].weights
    assert {"layers.0.self_attn.o_proj.weight", "layers.0.mlp.up_proj.weight"} <= cut.keys()
    assert "layers.0.mlp.down_proj.weight" not in cut  # each of its rows is one block
