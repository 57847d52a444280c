"""A checkpoint of Qwen3's shape in plain JAX: only attention and the choice of rows are marked."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from safetensors.numpy import load_file

from hloserve.models import Batch, export, ops
from hloserve.models.architectures import read_config


def export_plainly(checkpoint: Path, output: Path) -> Path:
    config = read_config(checkpoint / "config.json")
    head_dim = config.kv_shape[1]
    frequencies = config.rope.inverse_frequencies(head_dim).astype("float32")

    def norm(x: Array, weight: Array) -> Array:
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + config.rms_norm_eps) * weight

    def rotate(x: Array, cos: Array, sin: Array) -> Array:
        low, high = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)

    def step(
        weights: dict[str, Any], batch: Batch, pools: list[Array]
    ) -> tuple[Array, list[Array]]:
        table = weights["model.embed_tokens.weight"]
        x = table[batch.input_ids].astype(jnp.float32)
        angles = batch.input_positions[:, None, None] * frequencies
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        for index in range(config.num_hidden_layers):
            prefix = f"model.layers.{index}."
            w = {n.split(".")[-2]: each for n, each in weights.items() if n.startswith(prefix)}
            h = norm(x, w["input_layernorm"])
            q, k, v = ((h @ w[f"{n}_proj"].T).reshape(x.shape[0], -1, head_dim) for n in "qkv")
            q, k = rotate(norm(q, w["q_norm"]), cos, sin), rotate(norm(k, w["k_norm"]), cos, sin)
            heads, pools[index] = ops.paged_attention(q, k, v, pools[index], batch)
            x += heads.reshape(x.shape[0], -1) @ w["o_proj"].T
            h = norm(x, w["post_attention_layernorm"])
            x += (jax.nn.silu(h @ w["gate_proj"].T) * (h @ w["up_proj"].T)) @ w["down_proj"].T
        x = norm(ops.select_rows(x, batch.logits_indices), weights["model.norm.weight"])
        return x @ weights.get("lm_head.weight", table).T, pools

    export(
        step,
        load_file(checkpoint / "model.safetensors"),
        output,
        kv_shapes=[config.kv_shape] * config.num_hidden_layers,
        max_model_len=config.max_model_len,
        tokenizer=checkpoint,
    )
    return output
