"""Each family as llama.cpp converts it.

`gguf_headers.json` has each tiny model's config, and the keys and shapes that the converter wrote.
With LLAMA_CPP_SOURCE set to llama.cpp's folder, and sentencepiece installed, that runs too.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hloserve.models.architectures import architectures, build_model, read_config
from hloserve.models.checkpoints import gguf_model
from hloserve.models.checkpoints.gguf_file import GgufFile
from hloserve.models.checkpoints.tensors import ComputedTensor
from hloserve.models.exporting.weight_tree import WeightTree
from tests.checkpoints import VOCAB_SIZE, write_json
from tests.families import write_published
from tests.models.greedy import last_logits, relative_error

HEADERS = json.loads(Path(__file__).with_name("gguf_headers.json").read_text())
TOKENIZER = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "aa"], "token_type": [1, 1]}
TOKENIZER = {f"tokenizer.ggml.{k}": v for k, v in (TOKENIZER | {"merges": ["a a"]}).items()}
CONVERT = f"""
import json, os, pathlib, sys
sys.modules["kernels"], root = None, os.environ["LLAMA_CPP_SOURCE"]
sys.path[:0] = root, root + "/gguf-py"
import conversion, gguf
from conversion import base
source, file = map(pathlib.Path, sys.argv[1:3])
if len(sys.argv) > 4:  # the tower's file
    fields = base.ModelBase.load_hparams(source, False)
    name = base.get_model_architecture(fields, base.ModelType.MMPROJ)
    kind = conversion.get_model_class(name, mmproj=True)
    kind(source, gguf.LlamaFileType.ALL_F32, pathlib.Path(sys.argv[4]), eager=True).write()
saved = (source / "tokenizer.json").read_text()
padded = {{"model": {{"vocab": [0] * {VOCAB_SIZE}}}, "added_tokens": []}}
(source / "tokenizer.json").write_text(json.dumps(padded))  # or the embedding is cut to it
fields = base.ModelBase.load_hparams(source, False)
kind = conversion.get_model_class(base.get_model_architecture(fields, base.ModelType.TEXT))
kind.no_mtp = kind.supports_mtp_export
model = kind(source, gguf.LlamaFileType.ALL_F32, file, eager=True)
model = getattr(model, "impl", model)
model.set_vocab = lambda: [
    model.gguf_writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, value in json.loads(sys.argv[3]).items()
]
model.write()
(source / "tokenizer.json").write_text(saved)
"""


def test_every_gguf_family_has_a_header():
    names = {keys["general.architecture"] for _, keys, _ in HEADERS.values()}
    assert names == {form.name for each in architectures().values() for form in each.gguf}


@pytest.mark.parametrize("family", HEADERS)
def test_a_converted_header_gives_the_model_that_its_config_does(tmp_path, monkeypatch, family):
    fields, keys, listed = HEADERS[family]
    shapes = {name: tuple(map(int, shape)) for name, *shape in map(str.split, listed.split(", "))}
    tensors = {
        name: ComputedTensor("F32", shape, (), lambda shape=shape: [np.ones(shape, np.float32)])
        for name, shape in shapes.items()
    }
    monkeypatch.setattr(gguf_model, "read_gguf", lambda _: GgufFile(keys | TOKENIZER, tensors))
    config, checkpoint, _ = gguf_model.read_model(tmp_path)
    write_json(tmp_path / "config.json", fields)
    actual, expected = map(build_model, (config, read_config(tmp_path / "config.json")))
    assert checkpoint.take(WeightTree(expected).shapes).keys() == WeightTree(actual).leaves.keys()
    assert actual.kv_shapes == expected.kv_shapes
    for name in ("embedding_scale", "logit_scale", "soft_cap"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name))
    assert config.rope.scale == pytest.approx(expected.config.rope.scale)


@pytest.mark.slow
@pytest.mark.skipif("LLAMA_CPP_SOURCE" not in os.environ, reason="needs llama.cpp's converter")
@pytest.mark.parametrize("family", HEADERS)
def test_a_converted_file_answers_as_its_checkpoint(tmp_path, family):
    source = write_published(tmp_path / "checkpoint", family, **HEADERS[family][0])
    file = tmp_path / "model.gguf"
    subprocess.run([sys.executable, "-c", CONVERT, source, file, json.dumps(TOKENIZER)], check=True)
    assert relative_error(last_logits(file)[0], last_logits(source)[0]) < 1e-3
