"""The launcher: what it imports, and how it refuses."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

from hloserve import HloserveError
from tests.checkpoints import write_checkpoint
from tests.serving.processes import HLOSERVE

PROGRAM_WITHOUT_ROLES = """
func.func @main(%pool: tensor<4x16xf32> {tf.aliasing_output = 0 : i32}, %a: tensor<8xi32>,
                %b: tensor<8xi32>) -> (tensor<4x16xf32>, tensor<4x16xf32>) {
  return %pool, %pool : tensor<4x16xf32>, tensor<4x16xf32>
}
"""


def launch(*arguments, python_flags=(), **environment):
    command = [sys.executable, *python_flags, *HLOSERVE[1:], *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def assert_refused(result, named):
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert named in short(result.stderr[result.stderr.index("hloserve: ") :])


def short(message):
    assert len(message.splitlines()) <= 8  # a line for each fault
    assert max(map(len, message.splitlines())) < 400
    return message


@pytest.fixture
def refusal(run):
    """The message that the launcher would print, without the cost of a process."""

    def refusal(*arguments):
        with pytest.raises(HloserveError) as raised:
            run(*arguments)
        return short(str(raised.value))

    return refusal


def imported_by(result):
    assert result.returncode == 0, result.stderr
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_help_needs_no_jax_and_shows_no_flags_of_absl():
    result = launch("serve", "--help", python_flags=["-X", "importtime"])
    assert not {"jax", "numpy"} & imported_by(result)
    assert "--max_model_len" in result.stdout
    assert "logtostderr" not in result.stdout


def test_missing_model_is_named(tmp_path):
    assert_refused(launch("generate", f"--model={tmp_path / 'absent'}", "--prompt=Hi"), "absent")


def test_port_in_use_is_named(tiny_bundle):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_refused(launch("serve", tiny_bundle, f"--port={port}"), f"port {port}")


def test_unknown_architecture_is_named(refusal, tmp_path):
    write_checkpoint(tmp_path, architectures=["MambaForCausalLM"], model_type="mamba")
    assert "amba" in refusal("generate", tmp_path, "--prompt=Hi")


def test_truncated_weights_are_named(refusal, tiny_bundle, tmp_path):
    bundle = shutil.copytree(tiny_bundle, tmp_path / "bundle")
    os.truncate(bundle / "weights.safetensors", 50_000)
    assert "weights.safetensors" in refusal("generate", bundle, "--prompt=Hi")


def test_program_with_an_unresolved_role_is_named(refusal, tmp_path):
    (tmp_path / "program.mlir").write_text(PROGRAM_WITHOUT_ROLES)
    assert "input_ids" in refusal("inspect", tmp_path / "program.mlir")


def test_prompt_that_is_too_long_is_named(refusal, tiny_bundle):
    message = refusal("generate", tiny_bundle, "--num_blocks=64", "--prompt=" + "a" * 2000)
    assert "max_model_len is 1,024" in message


@pytest.mark.slow
def test_generate_finds_paths_from_bazels_caller_and_imports_only_what_it_needs(tiny_bundle):
    result = launch(
        *(
            "generate",
            tiny_bundle.name,
            "--num_blocks=64",
            "--prompt=Hi",
            "--max_tokens=2",
            "--raw",
        ),
        python_flags=["-X", "importtime"],
        BUILD_WORKING_DIRECTORY=str(tiny_bundle.parent),
    )
    unneeded = {"flax", "huggingface_hub", "fastapi", "pydantic", "jinja2", "llguidance", "rich"}
    assert not unneeded & imported_by(result)
