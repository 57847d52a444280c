import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hloserve.hlo_tools import SessionConfig, load_program
from tests.plain_program import PlainModel


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return PlainModel().save(tmp_path_factory.mktemp("plain"))


@pytest.fixture
def bundle(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "bundle")


def test_every_format_gives_the_same_signature(saved, tmp_path):
    for form in ("hlo", "hlo.pb"):
        other = load_program(PlainModel().save(tmp_path / form, form))
        assert other.signature == load_program(saved).signature


def test_a_program_saved_on_windows_reads_the_same(saved, bundle):
    text = (bundle / "program.mlir").read_text()
    (bundle / "program.mlir").write_text(text, "utf-8-sig", newline="\r\n")
    assert load_program(bundle).signature == load_program(saved).signature


@pytest.mark.parametrize("dialect", ["stablehlo", "hlo"])
@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x: jax.pure_callback(np.sin, x, x), "calls back to the host"),
        (lambda x: jax.ffi.ffi_call("run_me", x)(x), "unknown custom call 'run_me'"),
        (lambda x: jax.ffi.ffi_call("hloserve_avx2_linear", x)(x), "unknown custom call"),
    ],
)
def test_a_program_that_leaves_xla_is_refused_by_name(tmp_path, dialect, step, message):
    path = tmp_path / {"stablehlo": "step.mlir", "hlo": "step.hlo"}[dialect]
    path.write_text(jax.jit(step).lower(jnp.ones(3)).as_text(dialect))
    with pytest.raises(ValueError, match=message):
        SessionConfig.from_program(load_program(path))


@pytest.mark.parametrize("suffix", ["txt", "hlo.pb"])
def test_xla_dumps_can_be_read_but_optimised_ones_not_served(tmp_path, suffix):
    lowered = jax.jit(lambda pool: jnp.tanh(pool) + 1, donate_argnums=0).lower(jnp.ones((4, 2)))
    forms = {"xla_dump_hlo_as_text": True, "xla_dump_hlo_as_proto": True}
    lowered.compile({"xla_dump_to": str(tmp_path), **forms})
    before, after = (
        load_program(next(tmp_path.glob(f"*{stage}_optimizations.{suffix}")))
        for stage in ("before", "after")
    )
    assert before.signature == after.signature
    assert (after.signature.parameters[0].aliased_output, before.obstacles) == (0, ())
    with pytest.raises(ValueError, match="optimised HLO"):
        SessionConfig.from_program(after)


@pytest.mark.parametrize("name", ["p.mlir", "p.mlirbc", "p.hlo", "p.hlo.pb"])
@pytest.mark.parametrize("contents", [b"", b"module {", b"\xff\xfe\x00junk"])
def test_a_file_that_is_no_program_gets_a_short_message(tmp_path, name, contents):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(ValueError, match=f"cannot parse .*{name}"):
        load_program(tmp_path / name)


def test_weights_that_do_not_match_the_program_are_named(bundle):
    weights = load_file(bundle / "weights.safetensors")
    missing, wrong = sorted(weights)[:2]
    del weights[missing]
    save_file(weights | {wrong: weights[wrong].astype(np.float16)}, bundle / "weights.safetensors")
    with pytest.raises(ValueError, match="cannot be served") as raised:
        SessionConfig.from_program(load_program(bundle))
    first, second = str(raised.value).splitlines()[1:]
    assert missing in first and "is not in weights.safetensors" in first
    assert wrong in second and "is f16[" in second


def test_truncated_weights_are_named(bundle):
    path = bundle / "weights.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="truncated or damaged"):
        load_program(bundle)


def test_a_bundle_cannot_link_outside_itself(bundle, tmp_path):
    (bundle / "tokenizer.json").rename(tmp_path / "secret")
    (bundle / "tokenizer.json").symlink_to(tmp_path / "secret")
    with pytest.raises(ValueError, match="outside the bundle"):
        load_program(bundle)


def test_a_bundle_with_two_programs_is_refused(bundle):
    (bundle / "program.hlo").touch()
    with pytest.raises(ValueError, match="exactly one"):
        load_program(bundle)


@pytest.mark.parametrize(("version", "message"), [(3, "upgrade hloserve"), ("1", "must be JSON")])
def test_an_unknown_format_version_is_refused(bundle, version, message):
    (bundle / "manifest.json").write_text(json.dumps({"format_version": version}))
    with pytest.raises(ValueError, match=message):
        load_program(bundle)
