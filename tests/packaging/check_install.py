"""Checks a clean install. `.ci/run` runs this with that environment's Python."""

import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path

import hloserve
from hloserve.kernels.cpu.library import supported_builds

MODEL, PROMPT = sys.argv[1:]

package = Path(hloserve.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()
assert importlib.metadata.version("hloserve") == hloserve.__version__
assert not any(map(importlib.util.find_spec, ("torch", "transformers")))

launcher = Path(sys.executable).with_name("hloserve")
command = [launcher, "generate", f"--model={MODEL}", f"--prompt={PROMPT}", "--temperature=0"]
text = subprocess.check_output([*command, "--max_tokens=16"], text=True)
assert "Paris" in text, text
serving = Path(__file__).with_name("check_serving.py")
subprocess.check_call([sys.executable, "-I", serving, MODEL, PROMPT, launcher])

with hloserve.LLM(MODEL) as llm, llm.session.profile() as seconds:
    llm.generate([PROMPT], hloserve.SamplingParams(max_tokens=2))
assert llm.session.same_bits and seconds, "the model did not run on the tuned kernels"
print(f"jax {importlib.metadata.version('jax')}, {supported_builds()[-1]} kernels: {text.strip()}")
