"""Export's time against a plain copy, its memory against the weights, and a cache hit's time.

python -m benchmarks.export CHECKPOINT_FOLDER
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RESOLVE = """
import resource, sys, time
start = time.perf_counter()
from hloserve.models.resolve import resolve_bundle
imported = time.perf_counter()
resolve_bundle(sys.argv[1])
peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
print(imported - start, time.perf_counter() - imported, peak_bytes)
"""


def resolve_in_new_process(checkpoint: Path, cache: str) -> list[float]:
    """Returns the seconds to import, the seconds to resolve, and the peak memory in bytes."""
    environment = os.environ | {"HLOSERVE_CACHE_DIR": cache}
    output = subprocess.check_output([sys.executable, "-c", RESOLVE, checkpoint], env=environment)
    return [float(word) for word in output.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    files = list(args.checkpoint.glob("*.safetensors"))
    weight_bytes = sum(file.stat().st_size for file in files)
    rounds = []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as scratch:
            start = time.perf_counter()
            for file in files:
                shutil.copyfile(file, Path(scratch, file.name))
            copy_s = time.perf_counter() - start
        with tempfile.TemporaryDirectory() as cache:
            _, export_s, peak_bytes = resolve_in_new_process(args.checkpoint, cache)
            import_s, hit_s, _ = resolve_in_new_process(args.checkpoint, cache)
        rounds.append((copy_s, export_s, peak_bytes, import_s, hit_s))
    copy_s, export_s, peak_bytes, import_s, hit_s = map(
        statistics.median, zip(*rounds, strict=True)
    )
    print(f"export: {export_s:.2f} s, {export_s / copy_s:.1f} x a plain copy ({copy_s:.2f} s)")
    print(f"memory: {peak_bytes / 1e6:.0f} MB, {peak_bytes / weight_bytes:.2f} x the weights")
    print(f"hit:    {hit_s * 1e3:.1f} ms, after {import_s * 1e3:.0f} ms of imports")


if __name__ == "__main__":
    main()
