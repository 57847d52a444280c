"""Real vocabularies, against the token ids that llama.cpp keeps from each reference tokenizer."""

import os
from pathlib import Path

import pytest

from hloserve.models.checkpoints.gguf_file import read_gguf
from hloserve.models.checkpoints.gguf_text import text_files
from hloserve.serving.text.tokenizer import Tokenizer

NAMES = ["gemma-4", "gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35"]
NAMES += ["refact", "starcoder"]  # which split words as Granite does
END = "\n__ggml_vocab_test__\n"


@pytest.mark.slow
@pytest.mark.skipif("LLAMA_CPP_SOURCE" not in os.environ, reason="needs llama.cpp's vocabularies")
@pytest.mark.parametrize("name", NAMES)
def test_token_ids_are_those_of_the_reference(tmp_path, name):
    file = Path(os.environ["LLAMA_CPP_SOURCE"], "models", f"ggml-vocab-{name}.gguf")
    keys = read_gguf(file).keys
    for part, text in text_files(keys, len(keys["tokenizer.ggml.tokens"]), name == "phi-3").items():
        (tmp_path / part).write_text(text, "utf-8")
    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(END).split(END)
    expected = [
        list(map(int, line.split())) for line in Path(f"{file}.out").read_text().splitlines()
    ]
    encode = Tokenizer(tmp_path).encode
    assert texts and [encode(text, add_special_tokens=False) for text in texts] == expected
