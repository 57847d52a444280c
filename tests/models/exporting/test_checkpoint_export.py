import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from jax.extend import mlir
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context
from safetensors.numpy import load_file, save_file

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import NAME_ATTRIBUTE, OP_ATTRIBUTE
from hloserve.hlo_tools.ops import Mark, Op
from hloserve.models.checkpoints.tensors import read_tensors
from hloserve.models.exporting.checkpoint_export import export_checkpoint
from tests.checkpoints import (
    ARCHITECTURES,
    END_OF_TURN,
    shard_weights,
    write_checkpoint,
    write_json,
)

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
QUERY = "model.layers.1.self_attn.q_proj.weight"


@pytest.fixture
def checkpoint(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint, tmp_path / "model")


def exported(checkpoint, **options):
    bundle = checkpoint.with_name("bundle")
    export_checkpoint(str(checkpoint), bundle, **options)
    return bundle


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit_weights(checkpoint, edit):
    weights = load_file(checkpoint / "model.safetensors")
    save_file(edit(weights), checkpoint / "model.safetensors")


def test_program_carries_names_marks_and_context(tmp_path):
    bundle = exported(write_checkpoint(tmp_path / "model", "qwen3_moe", mlp_only_layers=[0]))
    program = (bundle / "program.mlirbc").read_bytes()
    with make_ir_context() as context:
        module = mlir.deserialize_portable_artifact(program, context)
        assert module.operation.attributes["hloserve.max_model_len"].value == 1024
        main = ir.SymbolTable(module.operation)["main"]
        names = [attributes[NAME_ATTRIBUTE].value for attributes in main.arg_attrs]
        marked = [f.attributes for f in module.body.operations if OP_ATTRIBUTE in f.attributes]
        assert {Mark.from_json(found[OP_ATTRIBUTE].value).op for found in marked} == {
            *(Op.EMBEDDING, Op.LINEAR, Op.RMS_NORM, Op.ROTARY_TABLE, Op.ROTARY),
            *(Op.PAGED_ATTENTION, Op.GATED_ACTIVATION, Op.EXPERTS, Op.SELECT_ROWS),
        }
        assert all("no_inline" in found for found in marked)
        text = str(module)
    assert set(names[9:]) == set(load_file(bundle / "weights.safetensors"))
    assert text.count("custom_call") == text.count("@shape_assertion")
    assert b".py" not in program


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_weights_keep_their_bits_and_are_aligned(tmp_path, dtype):
    checkpoint = write_checkpoint(tmp_path / "model", torch_dtype=dtype, head_dim=6)
    path = exported(checkpoint) / "weights.safetensors"
    stored = load_file(path)
    for name, weight in load_file(checkpoint / "model.safetensors").items():
        copy = stored[name.removeprefix("model.")]
        assert (copy.dtype, copy.tobytes()) == (weight.dtype, weight.tobytes())
    spans = [tensor.spans[0] for tensor in read_tensors(path).values()]
    assert all(span.start % 64 == 0 for span in spans if span.size_bytes % 64 == 0)


def test_export_holds_only_a_piece_of_the_weights(tmp_path):
    checkpoint = write_checkpoint(tmp_path / "model", vocab_size=200_000, torch_dtype="float32")
    tracemalloc.start()
    exported(checkpoint)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (checkpoint / "model.safetensors").stat().st_size / 3


def save_as_on_windows(checkpoint):
    for path in checkpoint.glob("*config.json"):
        text = path.read_text()
        text = text if path.name.startswith("tokenizer") else "\n" + text.replace("\n", "\n\n")
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")


def rename_weights(checkpoint, old, new):
    edit_weights(checkpoint, lambda all: {k.replace(old, new): v for k, v in all.items()})


def add_harmless_tensors(checkpoint):
    names = ("v_head.summary.weight", "model.layers.0.self_attn.k_scale", "mtp.fc.weight")
    edit_weights(checkpoint, lambda all: all | {name: all[QUERY].copy() for name in names})


@pytest.mark.parametrize(
    "change",
    [
        shard_weights,
        save_as_on_windows,
        add_harmless_tensors,
        lambda folder: edit_weights(folder, lambda weights: weights | {HEAD: weights[TABLE]}),
        lambda folder: rename_weights(folder, TABLE, HEAD),
        lambda folder: rename_weights(folder, "model.", ""),
    ],
    ids=["sharded", "windows", "harmless", "tied_head_saved", "only_head_saved", "no_prefix"],
)
def test_other_forms_of_a_checkpoint_give_the_same_bundle(checkpoint, tiny_bundle, change):
    change(checkpoint)
    assert contents(exported(checkpoint)) == contents(tiny_bundle)


def test_fused_experts_give_the_same_bundle(tmp_path):
    def fuse(weights):
        def stack(name):
            return np.stack([weights.pop(f"{prefix}.{e}.{name}_proj.weight") for e in range(8)])

        prefix = "model.layers.0.mlp.experts"
        weights[f"{prefix}.gate_up_proj"] = np.concatenate([stack("gate"), stack("up")], axis=1)
        weights[f"{prefix}.down_proj"] = stack("down")
        return weights

    checkpoint = write_checkpoint(tmp_path / "model", "qwen3_moe", num_hidden_layers=1)
    expected = contents(exported(checkpoint))
    edit_weights(checkpoint, fuse)
    assert contents(exported(checkpoint)) == expected


def test_a_config_of_fewer_layers_than_the_weights_is_refused(checkpoint):
    config = json.loads((checkpoint / "config.json").read_text())
    (checkpoint / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    with pytest.raises(HloserveError, match=r"11 tensors .* no place for, such as layers\.1\."):
        exported(checkpoint)


def test_a_tied_head_that_differs_is_used_and_reported(checkpoint, caplog):
    edit_weights(checkpoint, lambda all: all | {HEAD: -all[TABLE]})
    assert HEAD in load_file(exported(checkpoint) / "weights.safetensors")
    assert "lm_head.weight differs" in caplog.text


def test_eos_comes_from_the_config_when_there_is_no_other_and_templates_are_kept(checkpoint):
    (checkpoint / "generation_config.json").unlink()
    (checkpoint / "chat_template.jinja").write_text("a\nb", encoding="utf-8-sig", newline="\r\n")
    files = contents(exported(checkpoint))
    assert json.loads(files["generation_config.json"]) == {"eos_token_id": END_OF_TURN}
    assert files["chat_template.jinja"] == b"a\nb"


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def name_shard(folder, name):
    shard_weights(folder)
    write_json(folder / "model.safetensors.index.json", {"weight_map": {TABLE: name}})


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
FAULTS = {
    "lacks 1 of its 3 shards, starting with model-00002": lambda f: shard_weights(f)[1].unlink(),
    "model.safetensors is truncated": lambda f: truncate(f / "model.safetensors"),
    "model-00003.* is truncated": lambda f: truncate(shard_weights(f)[2]),
    "safetensors is a Git LFS pointer": lambda f: (f / "model.safetensors").write_text(POINTER),
    "tokenizer.json is a Git LFS pointer": lambda f: (f / "tokenizer.json").write_text(POINTER),
    "only pickled weights": lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
    "has no model.safetensors": lambda f: (f / "model.safetensors").unlink(),
    "has no tokenizer.json": lambda f: (f / "tokenizer.json").unlink(),
    "has no config.json": lambda f: (f / "config.json").unlink(),
    "config.json is not valid JSON.* line": lambda f: truncate(f / "config.json"),
    "config.json is not valid JSON": lambda f: (f / "config.json").write_text("[" * 100_000),
    "names the shard '../other.safetensors'": lambda f: name_shard(f, "../other.safetensors"),
    "no tensor layers.1.self_attn.q_proj.weight": lambda f: rename_weights(f, QUERY, "other"),
    r"q_proj.weight .* shape \[64, 64\].* calls for \[128, 64\]": lambda f: edit_weights(
        f, lambda weights: weights | {QUERY: weights[QUERY][:64]}
    ),
    "is I8, so it may be already quantised": lambda f: edit_weights(
        f, lambda weights: weights | {QUERY: weights[QUERY].astype(np.int8)}
    ),
    "eos_token_id is '</s>'": lambda f: write_json(
        f / "generation_config.json", {"eos_token_id": "</s>"}
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_broken_checkpoint_is_refused_with_its_cause_and_leaves_nothing(checkpoint, message):
    FAULTS[message](checkpoint)
    with pytest.raises(HloserveError, match=message):
        exported(checkpoint)
    assert list(checkpoint.parent.iterdir()) == [checkpoint]


def test_output_replaces_an_earlier_export_but_no_other_file(checkpoint):
    bundle = exported(checkpoint)
    before = contents(bundle)
    assert contents(exported(checkpoint, block_size=16)) != before
    (bundle / "notes.txt").write_text("mine")
    for output in (bundle, bundle / "notes.txt", checkpoint):
        with pytest.raises(HloserveError, match="choose a new or empty folder"):
            export_checkpoint(str(checkpoint), output)
    assert (bundle / "notes.txt").read_text() == "mine"


def test_current_folder_is_not_replaced_under_the_shell(tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(HloserveError, match="name a folder inside it"):
        export_checkpoint(str(tiny_checkpoint), Path())


@pytest.mark.slow
@pytest.mark.parametrize("family", ARCHITECTURES)
def test_checkpoint_saved_again_by_transformers_gives_the_same_model(tmp_path, family):
    from transformers import AutoModelForCausalLM

    yarn = {"type": "yarn", "factor": 2.0}
    checkpoint = write_checkpoint(
        tmp_path / "model", family, rope_scaling=yarn, num_hidden_layers=1
    )
    before = contents(exported(checkpoint))
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    (checkpoint / "model.safetensors").unlink()
    model.save_pretrained(checkpoint, max_shard_size="50KB")
    after = contents(exported(checkpoint))
    for name in ("program.mlirbc", "weights.safetensors"):
        assert after[name] == before[name]


@pytest.mark.parametrize("block_size", [0, 24, 2**20])
def test_unusable_block_size_is_refused(checkpoint, block_size):
    with pytest.raises(HloserveError, match=f"block_size is {block_size}; .* multiple of 16"):
        exported(checkpoint, block_size=block_size)
