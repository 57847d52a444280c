import shutil
import subprocess
import sys

import pytest

from hloserve import LLM, SamplingParams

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
