"""The files around tiny encoders, and an embedder of one's own that needs no torch."""

import numpy as np
from tokenizers import Tokenizer, processors

from hloserve.models import export, ops
from tests.checkpoints import VOCAB_SIZE, write_json, write_tokenizer

MEAN = ("Pooling", {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False})


def write_pair_tokenizer(folder):
    """A token a byte, between marks as BERT has them."""
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    marks = [("<|im_start|>", 257), ("<|im_end|>", 258)]
    single = "<|im_start|> $A <|im_end|>"
    pair = f"{single} $B:1 <|im_end|>:1"
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, marks)
    tokenizer.save(str(folder / "tokenizer.json"))


def write_modules(folder, *modules):
    entries = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, settings) in enumerate(modules, 1):
        entries.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        (folder / entries[-1]["path"]).mkdir()
        write_json(folder / entries[-1]["path"] / "config.json", settings)
    write_json(folder / "modules.json", [e | {"name": str(i)} for i, e in enumerate(entries)])


WEIGHTS = {"table": np.random.default_rng(0).normal(size=(VOCAB_SIZE, 16)).astype(np.float32)}


def own_step(weights, batch, pools):
    x = ops.embedding(weights["table"], batch.input_ids)
    heads = x.reshape(-1, 2, 8)
    x += ops.self_attention(heads, heads, heads, batch).reshape(x.shape)
    return {"embedding": ops.pool_rows(x, batch)}, pools


def export_own(folder, step=own_step, **changes):
    write_pair_tokenizer(folder)
    settings = {"kv_shapes": [], "max_model_len": 100, "prompts": {"query": "q: "}} | changes
    export(step, WEIGHTS, folder / "bundle", tokenizer=folder, **settings)
    return folder / "bundle"
