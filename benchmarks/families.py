"""Each family's share of the memory bandwidth in one stream's decode, at a published width.

Weights are random. There are few layers, few experts and a small vocabulary, which keeps the files
small and makes the work around each matmul count for more than in the whole model.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

from benchmarks.random_checkpoint import RandomTensor
from hloserve.hlo_tools import SessionOptions
from hloserve.kernels.cpu.library import best_library
from hloserve.kernels.cpu.peaks import measure_peaks
from hloserve.models.architectures import build_model, read_config
from hloserve.models.exporting.bundle import write_bundle
from hloserve.models.exporting.decoder_programs import trace_decoder
from hloserve.models.exporting.weight_tree import WeightTree
from hloserve.runtime import Session
from hloserve.runtime.execution.batch import BatchRow

DEPTH, STEPS = 128, 24
SLIDING, FULL = "sliding_attention", "full_attention"


def sizes(
    model_type: str, hidden: int, inner: int, layers: int, heads: int, kv_heads: int, **more: object
) -> dict:
    fields = {"model_type": model_type, "hidden_size": hidden, "intermediate_size": inner}
    fields |= {"num_hidden_layers": layers, "num_attention_heads": heads, "vocab_size": 16384}
    return fields | {"num_key_value_heads": kv_heads, "tie_word_embeddings": True} | more


MODELS = {
    "Gemma 2 2B": sizes("gemma2", 2304, 9216, 4, 8, 4),
    "Gemma 3 1B": sizes("gemma3_text", 1152, 6912, 12, 4, 1, sliding_window=512),
    "Gemma 4 E2B": sizes(
        "gemma4_text",
        1536,
        6144,
        8,
        8,
        1,
        layer_types=[SLIDING, FULL] * 4,
        num_kv_shared_layers=4,
        use_double_wide_mlp=True,
        vocab_size_per_layer_input=16384,
        final_logit_softcapping=30,
    ),
    "Gemma 4 26B-A4B": sizes(
        "gemma4_text",
        2816,
        2112,
        3,
        16,
        8,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=12,
        top_k_experts=8,
        moe_intermediate_size=704,
        attention_k_eq_v=True,
        num_global_key_value_heads=2,
    ),
    "gpt-oss-20b": sizes("gpt_oss", 2880, 2880, 2, 64, 8, num_local_experts=6),
    "Ministral 3 3B": sizes("ministral3", 3072, 9216, 3, 32, 8),
    "Mixtral 8x7B": sizes("mixtral", 4096, 14336, 1, 32, 8, num_local_experts=2),
    "Phi-4-mini": sizes("phi3", 3072, 8192, 3, 24, 8, partial_rotary_factor=0.75),
    "Granite 3.3 2B": sizes(
        "granite", 2048, 8192, 5, 32, 8, residual_multiplier=0.22, attention_multiplier=0.0156
    ),
    "SmolLM3": sizes("smollm3", 2048, 11008, 4, 16, 4),
    "GPT-2 XL": sizes("gpt2", 1600, 6400, 10, 25, 25),
    "Qwen3.5 2B": sizes("qwen3_5_text", 2048, 6144, 8, 8, 2, linear_num_value_heads=16),
    "Qwen3.5 35B-A3B": sizes("qwen3_5_moe_text", 2048, 512, 4, 16, 2, num_experts=16),
    "LFM2 1.2B": sizes("lfm2", 2048, 12288, 5, 32, 8, full_attn_idxs=[2]),
    "LFM2 8B-A1B": sizes(
        "lfm2_moe", 2048, 7168, 5, 32, 8, full_attn_idxs=[2], num_experts=6, num_dense_layers=1
    ),
    "Granite 4.0 H Micro": sizes(
        "granitemoehybrid",
        2048,
        8192,
        4,
        32,
        8,
        layer_types=["mamba"] * 4,
        num_local_experts=0,
        shared_intermediate_size=8192,
        mamba_n_heads=64,
        mamba_d_state=128,
    ),
    "GLM-4.7-Flash": sizes("glm4_moe_lite", 2048, 10240, 4, 20, 20, n_routed_experts=8),
}


def make_bundle(folder: Path, fields: dict) -> Path:
    if not (folder / "manifest.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(fields))
        model = build_model(read_config(folder / "config.json"))
        leaves = enumerate(WeightTree(model).leaves.items())
        tensors = {name: RandomTensor(leaf.shape, seed) for seed, (name, leaf) in leaves}
        write_bundle(folder, trace_decoder(model, tensors, 32, folder), tensors, {})
    return folder


def bytes_per_s(session: Session) -> float:
    """Of the weights, KV and states that the kernels read."""
    library, times_s = best_library(), []
    before = library.call("bytes_read")
    for position in range(DEPTH, DEPTH + STEPS):
        row = BatchRow(
            [position], position, range(8), 1, state_read=0, state_writes={position + 1: 0}
        )
        start_s = time.perf_counter()
        session.run([row])
        times_s.append(time.perf_counter() - start_s)
    return (library.call("bytes_read") - before) / STEPS / statistics.median(times_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the bundles, which take 13 GB")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for name in args.only:
        bundle = make_bundle(args.folder / name, MODELS[name])
        with Session(bundle, SessionOptions(num_blocks=8)) as session:
            shares = sorted(
                bytes_per_s(session) / measure_peaks().bytes_per_s for _ in range(args.rounds)
            )
        if shares:
            spread = f"{shares[0]:.0%} to {shares[-1]:.0%}"
            print(f"| {name} | {statistics.median(shares):.0%} ({spread}) |", flush=True)


if __name__ == "__main__":
    main()
