import shutil
import signal
import subprocess
import sys

import pytest

from hloserve import LLM, SamplingParams
from hloserve.models.exporting.staging import staged

ISOLATED = """
import sys

def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise SystemExit(f"used the network: {arguments}")

sys.addaudithook(refuse_network)
for name in ("flax", "huggingface_hub", "hloserve.models.layers", "hloserve.models.ops"):
    sys.modules[name] = None

from hloserve import LLM, SamplingParams

with LLM(sys.argv[1]) as llm:
    print(ascii(llm.generate(["Hello"], SamplingParams(max_tokens=8, temperature=0))[0].text))
"""


@pytest.mark.slow
def test_bundle_serves_without_flax_model_code_or_network(tiny_bundle, tmp_path):
    moved = shutil.copytree(tiny_bundle, tmp_path / "moved")
    with LLM(str(tiny_bundle)) as llm:
        text = llm.generate(["Hello"], SamplingParams(max_tokens=8, temperature=0))[0].text
    assert text
    output = subprocess.check_output([sys.executable, "-c", ISOLATED, moved], text=True)
    assert output.strip() == ascii(text)


KILLED = """
import os, pathlib, sys
from hloserve.models.exporting.staging import staged

def die_at_a_rename(event, arguments, count=[0]):
    if event == "os.rename" and str(arguments[0]).startswith(sys.argv[1]):
        count[0] += 1
        if count[0] == int(sys.argv[2]):
            os.kill(os.getpid(), 9)

sys.addaudithook(die_at_a_rename)
with staged(pathlib.Path(sys.argv[1], "first")) as folder:
    (folder / "program.mlirbc").write_text("new")
"""


def export_program(output, text):
    with staged(output) as folder:
        (folder / "manifest.json").touch()
        (folder / "program.mlirbc").write_text(text)


@pytest.mark.slow
@pytest.mark.parametrize("rename", [1, 2])
def test_next_export_cleans_up_after_a_killed_one_and_its_old_bundle_is_kept(tmp_path, rename):
    export_program(tmp_path / "first", "old")
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path, str(rename)])
    assert killed.returncode == -signal.SIGKILL
    assert list(tmp_path.glob(".*"))
    export_program(tmp_path / "second", "other")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "second"]
    assert (tmp_path / "first/program.mlirbc").read_text() == "old"


def test_a_running_export_is_left_alone_by_one_beside_it(tmp_path):
    with staged(tmp_path / "first") as folder:
        (folder / "program.mlirbc").write_text("mine")
        export_program(tmp_path / "second", "other")
    assert (tmp_path / "first/program.mlirbc").read_text() == "mine"
