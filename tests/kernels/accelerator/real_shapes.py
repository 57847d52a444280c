"""Programs with no weights and the layer shapes of real models, one for each kind of layer."""

import re
from types import SimpleNamespace

import numpy as np

from hloserve.hlo_tools.adapters import Adapter, Term
from hloserve.hlo_tools.contract import Role
from hloserve.hlo_tools.formats import format_named
from hloserve.hlo_tools.options import SessionOptions
from hloserve.hlo_tools.program import load_program
from hloserve.hlo_tools.session_config import SessionConfig, StepShape
from hloserve.models import ops
from hloserve.models.architectures import build_model, read_config
from hloserve.models.caches import State
from hloserve.models.encoders import bert, modernbert
from hloserve.models.exporting.program import trace_program
from hloserve.models.exporting.weight_tree import WeightTree
from hloserve.models.towers import gemma3
from hloserve.models.towers.family import Settings
from hloserve.runtime.execution.compiler import Compiler
from tests.checkpoints import write_json

DECODE, PREFILL = StepShape(1, 1, 1), StepShape(2048, 256, 256)
LONG_TEXTS, IMAGE = StepShape(8192, 256, 256), StepShape(256, 1, 256)


def _model(model_type, hidden, inner, heads, kv_heads, head_dim, context, layers=1, **more):
    return more | {
        "model_type": model_type,
        "vocab_size": 1024,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": context,
        "num_hidden_layers": layers,
    }


MODELS = {
    "llama-3.1-8b": _model("llama", 4096, 14336, 32, 8, 128, 131_072),
    "phi-3-mini": _model("phi3", 3072, 8192, 32, 32, 96, 4096),
    "qwen3-30b-a3b": _model("qwen3_moe", 2048, 6144, 32, 4, 128, 40_960, num_experts=128),
    "gemma-2-9b": _model("gemma2", 3584, 14336, 16, 8, 256, 8192),
    "gemma-4-e4b": _model(
        *("gemma4_text", 2560, 10240, 8, 2, 256, 131_072, 2),
        layer_types=["full_attention"] * 2,
        num_kv_shared_layers=1,
        vocab_size_per_layer_input=1024,
    ),
    "gpt-oss-20b": _model("gpt_oss", 2880, 2880, 64, 8, 64, 131_072, num_local_experts=32),
    "deepseek-v3": _model("deepseek_v3", 7168, 18432, 128, 128, 64, 163_840),
    "qwen3.5-9b": _model(
        *("qwen3_5_text", 4096, 12288, 16, 4, 256, 262_144, 2), full_attention_interval=2
    ),
    "granite-4-h-micro": _model(
        *("granitemoehybrid", 2048, 8192, 32, 8, 64, 131_072),
        layer_types=["mamba"],
        mamba_n_heads=64,
        mamba_d_state=128,
        num_local_experts=0,
        num_experts_per_tok=0,
    ),
}
# Models whose matrices are stored quantised, and their format.
STORED = {"llama-3.1-8b": "Q4_K", "gpt-oss-20b": "MXFP4"}
ENCODERS = {
    "modernbert-large": (modernbert, _model("modernbert", 1024, 2624, 16, 16, 64, 8192, 2)),
    "minilm": (bert, _model("bert", 384, 1536, 12, 12, 32, 512)),
}


def _tensors(tree, stored=None):
    def tensor(name, shape):
        if stored and re.search(r"(_proj|embed_tokens|lm_head)(\.weight)?$", name):
            format = format_named(stored)
            return SimpleNamespace(dtype="U8", format=format, shape=format.stored_shape(shape))
        return SimpleNamespace(dtype="BF16", format=None, shape=shape)

    return {name: tensor(name, x.shape) for name, x in tree.leaves.items()}


def _write(folder, step, tensors, kv_shapes, length, **inputs):
    program = trace_program(step, tensors, kv_shapes, 32, length, **inputs)
    (folder / "program.mlirbc").write_bytes(program)
    return folder / "program.mlirbc"


def write_program(folder, name, stored=None):
    write_json(folder / "config.json", MODELS[name])
    config = read_config(folder / "config.json")
    model = build_model(config)
    tree = WeightTree(model)

    def step(weights, batch, pools):
        return tree.with_leaves(weights)(batch, pools)

    return _write(folder, step, _tensors(tree, stored), model.kv_shapes, config.max_model_len)


def write_encoder_program(folder, name):
    family, settings = ENCODERS[name]
    body = family.build(settings, classifies=False)
    tree = WeightTree(body.model)

    def step(weights, batch, _):
        return {"embedding": ops.pool_rows(tree.with_leaves(weights).hidden(batch), batch)}, []

    return _write(folder, step, _tensors(tree), (), body.max_model_len)


def write_vision_program(folder):
    """One layer of Gemma 3's tower, whose heads have 72 values."""
    sizes = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
    sizes |= {"num_hidden_layers": 1, "patch_size": 14, "image_size": 896}
    tower = gemma3.Gemma3(Settings(model={}, vision=sizes, processor={}), 2560)
    tree = WeightTree(tower)

    def step(weights, batch, _):
        features = tree.with_leaves(weights)(batch)
        return {"embedding": ops.select_rows(features, batch.logits_indices)}, []

    inputs = {"embeds_size": tower.num_patches * tower.patch_values}
    inputs["image_roles"] = (Role.IMAGE_PLACES, Role.PATCH_START_LOC)
    return _write(folder, step, _tensors(tree), (), 256, **inputs)


def llama_adapters():
    """Two of rank 16, on a linear that splits by outputs and on one that splits by inputs."""
    shapes = {"self_attn.q_proj": (4096, 4096), "mlp.down_proj": (14336, 4096)}
    terms = {
        f"layers.0.{module}.weight": Term(*(np.zeros((16, n), np.float32) for n in shape))
        for module, shape in shapes.items()
    }
    return tuple(Adapter(name, name.encode(), terms) for name in "ab")


def write_recurrent_program(folder):
    """No family has a plain recurrence, but a user's model may."""

    def step(weights, batch, pools):
        def token(state, x):
            state = 0.9 * state + x[:, None] * x
            return state, state.sum(axis=0)

        x = ops.embedding(weights["table"], batch.input_ids)
        x, pool = ops.recurrent(token, pools[0], x, batch)
        return ops.select_rows(x, batch.logits_indices), [pool]

    table = SimpleNamespace(dtype="BF16", format=None, shape=(512, 512))
    return _write(folder, step, {"table": table}, [State((512, 512))], 4096)


def compiler_for(path, platform, **options):
    program, options = load_program(path), SessionOptions(platform=platform, **options)
    return Compiler(program, options, SessionConfig.from_program(program, options))
