import json
import logging
import shutil
from dataclasses import replace

import numpy as np
import pytest

from hloserve.cli import inspect_command
from hloserve.hlo_tools import SessionOptions, mlir
from hloserve.hlo_tools.entry import read_signature, write_parameters
from hloserve.hlo_tools.program import load_program
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime.execution import pjrt
from hloserve.runtime.execution.batch import BatchRow
from hloserve.runtime.execution.session import Session
from tests.checkpoints import write_checkpoint
from tests.damage import flip_bit
from tests.models.greedy import OPTIONS, greedy

PROMPT = list(range(100, 170))
OPTIONAL = [
    "fuse_gating",
    "fuse_rotary",
    "fuse_qkv",
    "fold_norms",
    "fold_residuals",
    "select_early",
    "compress_weights",
]


def logprobs(bundle, **options):
    with Session(bundle, replace(OPTIONS, **options)) as session:
        return greedy(session, PROMPT, 4)[1]


@pytest.fixture(scope="module")
def expected(tiny_bundle):
    return logprobs(tiny_bundle)


def permute(bundle, folder):
    """Copies the bundle with its entry's parameters shuffled, and its program as text."""
    shutil.copytree(bundle, folder)
    with mlir.context():
        module = mlir.parse(load_program(bundle).bytecode)
        parameters, block = read_signature(module).parameters, mlir.function(module).entry_block
        order = np.random.default_rng(0).permutation(len(parameters))
        for index in order:
            old = block.arguments[index]
            old.replace_all_uses_with(block.add_argument(old.type, old.location))
        for _ in order:
            block.erase_argument(0)
        write_parameters(module, tuple(parameters[index] for index in order))
        (folder / "program.mlir").write_text(str(module))
    (folder / "program.mlirbc").unlink()
    return folder


def test_permuting_the_parameters_changes_the_indices_and_no_output(
    tiny_bundle, expected, tmp_path
):
    with (
        Session(permute(tiny_bundle, tmp_path / "b"), OPTIONS) as shuffled,
        Session(tiny_bundle, OPTIONS) as plain,
    ):
        assert shuffled.config.request_distribution_index != plain.config.request_distribution_index
        assert shuffled.config.kv_cache_indices != plain.config.kv_cache_indices
        np.testing.assert_array_equal(greedy(shuffled, PROMPT, 4)[1], expected)


@pytest.mark.usefixtures("unoptimized_sessions")
def test_without_kernels_the_same_bundle_gives_the_same_answer(tiny_bundle, expected, caplog):
    with caplog.at_level(logging.WARNING):
        plain = logprobs(tiny_bundle, disable_passes=("lower_to_kernels",), role="prefill")
    assert 0 < np.abs(plain - expected).mean() < 1e-3
    assert "slow reference" in caplog.text
    assert "whole KV buffer" not in caplog.text


@pytest.mark.parametrize("disabled", [*([name] for name in OPTIONAL), OPTIONAL], ids="+".join)
def test_no_optional_pass_changes_a_bit(tiny_bundle, expected, disabled):
    np.testing.assert_array_equal(logprobs(tiny_bundle, disable_passes=tuple(disabled)), expected)


def test_a_layer_becomes_five_kernel_calls(tiny_bundle):
    with Session(tiny_bundle, OPTIONS) as session, session.profile() as seconds:
        session.run([BatchRow([1], 0, [0], 1)])
    shapes = {"256x64", "64x128", "192x64", "64x96", "272x64"}
    others = {"embedding", "rotary_table", "paged_attention", "select_rows"}
    assert set(seconds) == {f"linear {shape}" for shape in shapes} | others


def test_every_shape_edge_gives_the_same_bits(tiny_bundle):
    options = SessionOptions(max_num_batched_tokens=64, max_num_seqs=40, num_blocks=80)
    with Session(tiny_bundle, options) as session:
        assert session.same_bits
        whole = np.array(session.run([BatchRow(PROMPT[:64], 0, [0, 1], 64)]))
        for count in (1, 2, 31, 32, 33, 63):
            scored = session.run([BatchRow(PROMPT[:count], 0, [5, 3], count)])
            np.testing.assert_array_equal(np.array(scored)[:count], whole[:count])
        for count in (1, 32, 33, 40):
            rows = session.run([BatchRow(PROMPT[:1], 0, [block], 1) for block in range(count)])
            np.testing.assert_array_equal(np.array(rows)[:count], whole[[0] * count])


def test_a_step_updates_the_pool_where_it_lies(tiny_bundle):
    with Session(tiny_bundle, OPTIONS) as session:

        def addresses():
            return session.kv_cache.step(
                lambda pools: (pools, [p.unsafe_buffer_pointer() for p in pools])
            )

        before = addresses()
        greedy(session, PROMPT, 2)
        assert addresses() == before


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([BatchRow([272], 0, [0], 1)], "token_ids"),
        ([BatchRow([], 0, [0], 0)], "token_ids"),
        ([BatchRow([1], 32, [0], 1)], "block_ids"),
        ([BatchRow([1], 0, [32], 1)], "block_ids"),
        ([BatchRow([1], 1024, list(range(32)), 1)], "max_model_len"),
        ([BatchRow([1], 0, [0], 2)], "num_logits"),
        ([BatchRow([1] * 65, 0, [0, 1, 2], 1)], "65 tokens"),
        ([], "needs a row"),
    ],
)
def test_a_bad_row_is_refused_and_the_session_goes_on(tiny_bundle, expected, rows, message):
    with Session(tiny_bundle, OPTIONS) as session:
        with pytest.raises(ValueError, match=message):
            session.run(rows)
        np.testing.assert_array_equal(greedy(session, PROMPT, 4)[1], expected)


def test_a_warm_start_compiles_no_step_and_damage_is_rebuilt(
    tiny_bundle, expected, tmp_path, monkeypatch
):
    monkeypatch.setenv("HLOSERVE_CACHE_DIR", str(tmp_path))
    compiled, serialize = [], pjrt.Devices.serialize
    monkeypatch.setattr(pjrt.Devices, "serialize", lambda *a: compiled.append(1) or serialize(*a))
    logprobs(tiny_bundle)
    logprobs(tiny_bundle)
    assert len(compiled) == 2
    for path in [*tmp_path.glob("weights/*/0.bin"), *tmp_path.glob("programs/*/1.bin")]:
        flip_bit(path)
    np.testing.assert_array_equal(logprobs(tiny_bundle), expected)
    assert len(compiled) == 4
    logprobs(tiny_bundle, role="prefill")
    assert len(compiled) == 5, "a prefill worker compiles no shape for decoding"


def test_changed_weights_are_never_served_stale(tiny_bundle, tmp_path):
    bundle = shutil.copytree(tiny_bundle, tmp_path / "bundle")
    other = resolve_bundle(str(write_checkpoint(tmp_path / "other", seed=1)))
    with (
        Session(bundle, OPTIONS) as before,
        Session(tiny_bundle, replace(OPTIONS, threads=1)) as twin,
    ):
        assert before.fingerprint == twin.fingerprint
    for name in ("weights.safetensors", "manifest.json"):
        (bundle / name).write_bytes((other / name).read_bytes())
    np.testing.assert_array_equal(logprobs(bundle), logprobs(other))
    with Session(bundle, OPTIONS) as after:
        assert after.fingerprint != before.fingerprint


def test_an_unknown_pass_is_refused_with_the_known_ones(tiny_bundle):
    with pytest.raises(ValueError, match=r"'fuse_all'; choose from .*fuse_qkv"):
        Session(tiny_bundle, SessionOptions(disable_passes=("fuse_all",)))


def test_int4_spares_routers_and_tables_and_keeps_same_bits(tmp_path, capsys):
    bundle = resolve_bundle(str(write_checkpoint(tmp_path, "qwen3_moe", num_hidden_layers=1)))
    inspect_command.run(bundle, replace(OPTIONS, quantization="int4"), as_json=True, dump=None)
    passes = json.loads(capsys.readouterr().out)["passes"]
    (changes,) = (step["changes"] for step in passes if step["name"] == "quantize_weights")
    assert changes == {"weights stored as int8": 2, "weights stored as int4": 3}
    rounded = {"quantization": "int4", "calibration": "none"}
    whole = logprobs(bundle, **rounded)
    chunked = logprobs(bundle, **rounded, max_num_batched_tokens=3, threads=1)
    np.testing.assert_array_equal(whole, chunked)
