"""int4 that is fitted to text, from the program alone."""

import logging
import shutil
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from hloserve import LLM
from hloserve.cli.main import launch
from hloserve.common import machine
from hloserve.common.cache import ArtifactCache
from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.program import load_program
from hloserve.kernels.cpu.fitting import Fitter
from hloserve.models import export, ops
from hloserve.runtime.execution.batch import BatchRow
from hloserve.runtime.execution.calibration import calibrate, progress, subject
from hloserve.runtime.execution.session import Session
from tests import towers
from tests.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.damage import flip_bit
from tests.encoders import write_pair_tokenizer
from tests.families import FAMILIES, write_family
from tests.models.greedy import OPTIONS, last_logits, relative_error
from tests.plain_program import PlainModel

pytestmark = pytest.mark.usefixtures("unoptimized_sessions")

INT4 = replace(OPTIONS, quantization="int4", max_num_batched_tokens=32, threads=1)
TEXT = "The tide comes in, and the tide goes out. " * 60


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(subject, "SAMPLE_TOKENS", 24)


@pytest.fixture
def bundle(tiny_bundle, tmp_path):
    """One that has not been calibrated, and which leaves nothing for other tests to find."""
    folder = shutil.copytree(tiny_bundle, tmp_path / "bundle")
    yield folder
    ArtifactCache().clear(str(folder))


def pieces(bundle):
    entries = (entry for entry in ArtifactCache().entries() if entry.label == str(bundle))
    return [file for entry in entries for file in entry.path.glob("rows.bin")]


def weights_hash(bundle, **options):
    return calibrate.fitted_weights(load_program(bundle), replace(INT4, **options)).digest


def logits(session, tokens, **how):
    row = BatchRow(tokens, 0, [0], len(tokens), state_writes={})
    return np.array(session.run([row], **how))[: len(tokens)]


def test_a_stopped_run_resumes_on_other_threads_to_the_same_weights(bundle, monkeypatch, caplog):
    monkeypatch.setattr(calibrate, "MIN_PIECE_BYTES", 1)
    monkeypatch.setattr(progress, "LOG_EVERY_S", 0)
    with caplog.at_level(logging.INFO):
        expected = weights_hash(bundle)
    assert "100%, about 1 min left. --calibration=none" in caplog.messages[-1]
    ArtifactCache().clear(str(bundle))

    fit, parts = Fitter.fit, []

    def counting(fitter, weights):
        parts.append(weights.shape)
        if len(parts) == 8:  # the second layer's first
            raise KeyboardInterrupt
        return fit(fitter, weights)

    monkeypatch.setattr(Fitter, "fit", counting)
    with pytest.raises(KeyboardInterrupt):
        weights_hash(bundle, threads=3)
    assert calibrate.cached_weights(load_program(bundle), INT4) is None
    monkeypatch.setattr(calibrate, "write_samples", None)
    assert weights_hash(bundle, threads=3) == expected
    moved = shutil.copytree(bundle, bundle.with_name("moved"))
    assert weights_hash(moved) == expected and len(parts) == 2 * 7 + 1


def test_a_draft_takes_calibrated_weights_only_if_they_are_there_and_saved_kv_is_apart(bundle):
    def draft():
        with Session(bundle, replace(INT4, quantization=None)) as session:
            session.load_copy()
            return logits(session, [5, 6, 7], on_copy=True)

    before = draft()
    assert not pieces(bundle)
    with (
        Session(bundle, INT4) as fitted,
        Session(bundle, replace(INT4, calibration="none")) as rounded,
    ):
        assert fitted.fingerprint != rounded.fingerprint
        np.testing.assert_array_equal(before, logits(rounded, [5, 6, 7]))
        np.testing.assert_array_equal(draft(), logits(fitted, [5, 6, 7]))
        assert (before != logits(fitted, [5, 6, 7])).any()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "deepseek_v3", "qwen3_vl"])
def test_any_kind_of_model_writes_its_text_and_comes_closer(tmp_path, family):
    bundle = (write_family if family in FAMILIES else towers.write_bundle)(tmp_path, family)
    samples = np.random.default_rng(0).integers(97, 103, (33, 24)).tolist()
    given = tuple(map(tuple, samples[1:]))
    assert weights_hash(bundle) != weights_hash(bundle, calibration=given)
    results = []
    for quantization, calibration in [(None, None), ("int4", "none"), ("int4", given)]:
        with Session(
            bundle, replace(INT4, quantization=quantization, calibration=calibration)
        ) as session:
            results.append(logits(session, samples[0]))
    exact, rounded, fitted = results
    assert relative_error(fitted, exact) < 0.8 * relative_error(rounded, exact)


@pytest.mark.slow
def test_an_export_has_the_bits_of_calibrating_at_load(tmp_path):
    sizes = {"num_hidden_layers": 1, "moe_intermediate_size": 64}
    checkpoint, small = write_checkpoint(tmp_path / "in", "qwen3_moe", **sizes), tmp_path / "out"
    assert launch(["export", str(checkpoint), f"--output={small}", "--quantization=int4"]) == 0
    assert pieces(checkpoint)
    np.testing.assert_array_equal(
        last_logits(small)[0], last_logits(checkpoint, quantization="int4")[0]
    )


@pytest.mark.slow
def test_a_file_is_known_by_its_text_and_a_damaged_result_is_remade(bundle, tmp_path):
    def fingerprint(name, text, **options):
        (file := tmp_path / name).write_text(text)
        with LLM(
            bundle, quantization="int4", calibration=file, max_num_batched_tokens=2, **options
        ) as llm:
            return llm.session.fingerprint

    first = fingerprint("a.txt", TEXT)
    (piece,) = pieces(bundle)
    whole = piece.read_bytes()
    flip_bit(piece)
    assert fingerprint("b.txt", TEXT, disable_passes=("fuse_qkv",)) == first  # which packs anew
    assert piece.read_bytes() == whole
    assert fingerprint("a.txt", TEXT.upper()) != first


@pytest.mark.slow
def test_an_encoder_is_calibrated_on_a_file_and_says_that_it_cannot_write(tmp_path, caplog):
    def embed(**options):
        with LLM(bundle, **options) as llm:
            return np.array(llm.embed("the tide goes in")[0].embedding)

    def step(weights, batch, pools):  # with plain matmuls, on weights that it must transpose
        x = weights["table"][batch.input_ids]
        for matrix in weights["layers"]:
            x += jnp.tanh(x @ matrix) / 2
        return {"embedding": ops.pool_rows(x, batch)}, pools

    random, bundle, file = np.random.default_rng(0), tmp_path / "encoder", tmp_path / "text"
    table, *layers = (
        random.normal(size=(n, 64)).astype(np.float32) / 8 for n in (VOCAB_SIZE, 64, 64, 64)
    )
    write_pair_tokenizer(tmp_path)
    export(
        step,
        {"table": table, "layers": layers},
        bundle,
        kv_shapes=[],
        max_model_len=100,
        tokenizer=tmp_path,
    )
    file.write_text(TEXT)
    exact, rounded = embed(), embed(quantization="int4")
    assert "rounded without calibration, since an encoder cannot write" in caplog.text
    fitted = embed(quantization="int4", calibration=str(file))
    assert relative_error(fitted, exact) < 0.8 * relative_error(rounded, exact)


@pytest.mark.parametrize("case", ["fixes the sizes", "tensor_parallel_size", "of memory"])
def test_where_it_cannot_apply_the_default_warns_and_a_request_is_refused(
    bundle, case, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: 1000)
    program = load_program(PlainModel().save(tmp_path / "own") if "sizes" in case else bundle)
    options = replace(INT4, tensor_parallel_size=1 + ("parallel" in case))
    assert calibrate.fitted_weights(program, options) is None and case in caplog.text
    with pytest.raises(HloserveError, match=f"does not apply, since .*{case}.*=none"):
        calibrate.fitted_weights(program, replace(options, calibration="self"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": "self", "quantization": "int8"}, "only for quantization=int4"),
        ({"calibration": ""}, "give self, none or a text file"),
        ({"calibration": True}, "give self, none or a text file"),
        ({"calibration": ((1, -2),)}, "give self, none or a text file"),
        ({"calibration": ((1, 10**6),)}, "past the model's last"),
        ({"calibration": "slef"}, "not self, none or a file"),
        ({"calibration": "empty"}, "has no text"),
        ({"calibration": "binary"}, "not UTF-8"),
    ],
)
def test_a_bad_calibration_is_refused(tiny_bundle, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").write_text(" \n")
    (tmp_path / "binary").write_bytes(b"\xff\xfe")
    with pytest.raises(HloserveError, match=message):
        LLM(tiny_bundle, **{"quantization": "int4"} | options)
