import dataclasses
import json
import re
import shutil
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.program import load_program
from hloserve.hlo_tools.session_config import SessionConfig
from hloserve.models.checkpoints.gguf_text import text_files
from hloserve.models.exporting.checkpoint_export import read_checkpoint
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime.execution.batch import BatchRow
from hloserve.runtime.execution.compiler import Compiler
from hloserve.runtime.execution.session import Session
from hloserve.serving.prompt.text_model import TextModel
from hloserve.serving.text.tokenizer import Tokenizer
from tests.checkpoints import CHAT_TEMPLATE, END_OF_TEXT, END_OF_TURN
from tests.gguf_files import write_pair
from tests.models.greedy import OPTIONS, last_logits, relative_error

PLAIN_XLA = {"disable_passes": ("lower_to_kernels",), "role": "prefill"}  # which has one shape
SMALL = {"hidden_size": 32, "head_dim": 8, "intermediate_size": 32, "num_hidden_layers": 1}
SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp("gguf"), "llama", num_hidden_layers=1)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Its header is a good part of it."""
    return write_pair(tmp_path_factory.mktemp("small"), "qwen2", {}, "Q4_0", **SMALL)[0]


def test_a_file_answers_as_the_checkpoint_with_its_values_and_stays_small(pair):
    actual, session = last_logits(pair[0])
    assert relative_error(actual, last_logits(pair[1])[0]) < 0.03
    assert session.same_bits
    assert session.weight_bytes < 1.05 * pair[0].stat().st_size
    assert session.copy_obstacle == "the weights already have 4 bits"


@SLOW
def test_a_split_file_answers_alike_with_kernels_and_with_plain_xla(tmp_path, unoptimized_sessions):
    file, checkpoint = write_pair(tmp_path, "qwen3_moe", parts=6, num_hidden_layers=1)
    assert file.name == "model-00001-of-00003.gguf"
    expected = last_logits(checkpoint)[0]
    assert relative_error(last_logits(file, **PLAIN_XLA)[0], expected) < 1e-3
    assert relative_error(last_logits(file)[0], expected) < 0.05


@SLOW
def test_an_8_bit_file_has_a_4_bit_copy_to_draft_from(tmp_path):
    file, _ = write_pair(tmp_path, "qwen3_moe", {"gate_inp.weight": None}, "Q8_0")
    with Session(resolve_bundle(str(file)), OPTIONS) as session:
        assert session.copy_obstacle is None
        session.load_copy()
        assert session.loaded_copy_bytes < 0.6 * session.weight_bytes
        rows = [BatchRow([40], 0, [0], 1)]
        exact, drafted = (np.array(session.run(rows, on_copy=on))[0] for on in (False, True))
        assert 0.01 < relative_error(drafted, exact) < 0.6


@SLOW
def test_an_accelerator_warns_that_it_widens_quantised_matrices(pair):
    program = load_program(resolve_bundle(str(pair[0])))
    options = dataclasses.replace(OPTIONS, platform="tpu")
    compiler = Compiler(program, options, SessionConfig.from_program(program, options))
    left = compiler.rewrite().outcomes["lower_to_kernels"].left
    assert left["linear: its weights are stored quantised, and XLA widens them in every step"] == 8


def test_quantised_weights_are_not_quantised_again(pair):
    with pytest.raises(HloserveError, match="int8, but the weights are already quantised"):
        last_logits(pair[0], quantization="int8")


def test_the_text_side_comes_from_the_metadata(pair):
    text = TextModel.load(resolve_bundle(str(pair[0])))
    assert text.tokenizer.encode("the<think><|im_end|>") == [263, ord("e"), 259, END_OF_TURN]
    assert text.tokenizer.special_ids == {256, 257, 258}
    assert text.eos_ids == (END_OF_TURN, END_OF_TEXT)
    assert text.templates["default"].text == CHAT_TEMPLATE
    assert (
        json.loads(read_checkpoint(pair[0]).texts["generation_config.json"])["temperature"] == 0.6
    )


def test_pieces_merge_by_score_and_fall_back_to_bytes(tmp_path):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -2.0, "bc": -1.0, "▁a": -3.0}
    tokens = ["<unk>", "<s>", "<0x21>", *pieces]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 6] + [1] * len(pieces)}
    keys |= {"scores": [0.0] * 3 + [*pieces.values()], "bos_token_id": 1, "unknown_token_id": 0}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    for name, text in text_files(keys, len(tokens), strips=False).items():
        (tmp_path / name).write_text(text, "utf-8")
    assert [tokens[i] for i in Tokenizer(tmp_path).encode("abc!")] == ["<s>", "▁a", "bc", "<0x21>"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "rwkv7"}, "architecture 'rwkv7' is not supported in GGUF"),
        ({"general.type": "adapter"}, "general.type is 'adapter'"),
        ({"qwen2.attention.clamp_kqv": 8.0}, "qwen2.attention.clamp_kqv is 8.0, which is not impl"),
        ({"qwen2.block_count": 2**31 - 1}, "block_count is 2147483647"),
        ({"qwen2.block_count": "many"}, "wrong type"),
        ({"qwen2.attention.head_count": None}, "lacks attention.head_count"),
        ({"qwen2.feed_forward_length": 64}, "but its metadata calls for"),
        ({"tokenizer.ggml.pre": "new"}, "tokenizer.ggml.pre is 'new'"),
        ({"tokenizer.ggml.merges": ["a b"]}, "merge 'a b'"),
        ({"split.count": 2}, "split.count disagree"),
    ],
)
def test_a_file_that_we_cannot_honour_is_refused_by_name(tmp_path, keys, message):
    file, _ = write_pair(tmp_path, "qwen2", {}, "Q4_0", keys, **SMALL)
    with pytest.raises(HloserveError, match=message):
        resolve_bundle(str(file))


def test_damage_is_refused_with_its_cause(small, tmp_path):
    data, copy = small.read_bytes(), tmp_path / "copy.gguf"
    reader = gguf.GGUFReader(small)
    tensor = next(each for each in reader.tensors if each.name == "token_embd.weight")
    kind_at = tensor.field.offset + sum(part.nbytes for part in tensor.field.parts[:4])
    count_at = data.index(b"tokenizer.ggml.tokens") + len("tokenizer.ggml.tokens") + 8

    def patched(at, codes, value):
        return data[:at] + (new := struct.pack(codes, value)) + data[at + len(new) :]

    for damaged, message in [
        (b"", "does not start as GGUF does"),
        (data[:3000], "header runs to byte"),
        (data[:-40], "ends at byte"),
        (patched(4, ">I", 3), "big-endian"),
        (patched(8, "<Q", 2**60), "more keys and tensors than the limit"),
        (patched(count_at, "<Q", 2**40), "more values than the limit"),
        (patched(kind_at, "<I", gguf.GGMLQuantizationType.IQ2_XS), "token_embd.weight as IQ2_XS"),
        (patched(kind_at + 4, "<Q", 32), "overlaps another tensor"),
        (patched(tensor.data_offset, "<e", np.inf), "embed_tokens.weight .* is not finite"),
    ]:
        copy.write_bytes(damaged)
        with pytest.raises(HloserveError, match=message):
            resolve_bundle(str(copy))
    shutil.copy(small, part := tmp_path / "copy-00001-of-00002.gguf")
    with pytest.raises(HloserveError, match=re.escape("copy-00002-of-00002.gguf is missing")):
        resolve_bundle(str(part))


@pytest.mark.parametrize("trials", [100, pytest.param(600, marks=SLOW)])
def test_any_header_is_read_or_refused_in_little_memory(small, tmp_path, trials):
    data, reader, copy = small.read_bytes(), gguf.GGUFReader(small), tmp_path / "copy.gguf"
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]
    places = [
        field.offset + sum(part.nbytes for part in field.parts[:index])
        for field in fields
        for index in range(min(len(field.parts), 7))
    ]
    random, refused = np.random.default_rng(trials), 0
    tracemalloc.start()
    try:
        for _ in range(trials):
            damaged = bytearray(data)
            for at in random.choice(places, random.integers(1, 3)):
                size = int(random.choice([1, 4, 8]))
                value = [int(random.integers(14)), 2 ** int(random.integers(64)), -1][
                    random.integers(3)
                ]
                damaged[at : at + size] = (value % 256**size).to_bytes(size, "little")
            copy.write_bytes(damaged)
            try:
                read_checkpoint(copy)
            except HloserveError:
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()
    assert trials / 2 < refused < trials
