"""What makes two runs the same job."""

import json
from pathlib import Path

import xxhash
from absl import flags

from hloserve.cli.flags import SAMPLING
from hloserve.common.errors import HloserveError
from hloserve.common.paths import user_path
from hloserve.common.text_files import read_text
from hloserve.hlo_tools.contract import ENCODING_FILE, IMAGE_LAYOUT_FILE, PROGRAM_FILES
from hloserve.hlo_tools.manifest import Manifest, file_checksum
from hloserve.hlo_tools.options import SessionOptions
from hloserve.models.checkpoints.adapter_folders import read_adapters
from hloserve.models.checkpoints.layout import TEXT_FILES
from hloserve.serving.text.samples import with_samples

# With the sampling flags, these decide a result. The others only make room for it, or speed it up.
_DECIDING_FLAGS = ("max_tokens", "max_image_tokens", "quantization", "raw", "system")


def job_hash(bundle: Path, values: flags.FlagValues) -> str:
    """Of those flags and the contents of the model and adapters, so no path or host matters."""
    paths = (
        path
        for pattern in (*PROGRAM_FILES, *TEXT_FILES, ENCODING_FILE, IMAGE_LAYOUT_FILE)
        for path in bundle.glob(pattern)
    )
    facts: list[object] = [
        {path.name: file_checksum(path) for path in paths},
        Manifest.read(bundle).tensors or _weights_hash(bundle),
        values.chat_template and _template_text(values.chat_template),
        SAMPLING.given(values),
        {name: values[name].value for name in _DECIDING_FLAGS if values[name].value},
    ]
    options = SessionOptions(quantization=values.quantization, calibration=values.calibration)
    if options.calibrates:
        facts.append(with_samples(options, bundle).calibration or "self")
    if values.lora_modules:
        facts.append({each.name: each.digest.hex() for each in read_adapters(values.lora_modules)})
    return xxhash.xxh3_64_hexdigest(json.dumps(facts, sort_keys=True).encode())


def _template_text(given: str) -> str:
    if (path := user_path(given)).is_fifo():
        raise HloserveError(
            f"--chat_template {given} is a pipe, and a batch job reads it twice; give a file"
        )
    return read_text(path)


def _weights_hash(bundle: Path) -> str:
    """For a bundle without checksums. It is read once, and the cache keeps the result."""
    from hloserve.hlo_tools.program import load_program
    from hloserve.runtime.execution.weights import weights_digest

    weights = load_program(bundle).weights
    assert weights is not None
    return weights_digest(weights).hex()
