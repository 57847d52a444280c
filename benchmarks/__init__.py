"""The scripts behind docs/performance.md. Each runs as `python -m benchmarks.NAME`."""

import os
import sys

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The repository's root is on the path, and transformers would take kernels/ for its own plug-in.
sys.modules["kernels"] = None  # type: ignore[assignment]
os.environ["USE_HUB_KERNELS"] = "0"
