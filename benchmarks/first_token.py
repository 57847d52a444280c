"""A warm `hloserve generate` to its first output, against importing JAX and running one op."""

import argparse
import statistics
import subprocess
import sys
import time

ONE_OP = "import jax.numpy as jnp; print(jnp.ones(1) + 1, flush=True)"


def seconds_to_first_byte(command: list[str]) -> float:
    start_s = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        process.stdout.read(1)
        elapsed_s = time.perf_counter() - start_s
        process.stdout.read()
    assert process.returncode == 0, f"{command} failed"
    return elapsed_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    generate = [sys.executable, "-m", "hloserve.cli.main", "generate", f"--model={args.model}"]
    commands = [[sys.executable, "-c", ONE_OP], [*generate, "--prompt=Hello", "--max_tokens=1"]]
    rounds = [list(map(seconds_to_first_byte, commands)) for _ in range(1 + args.rounds)][1:]
    jax_s, hloserve_s = map(statistics.median, zip(*rounds, strict=True))
    print(f"JAX {jax_s:.2f} s, hloserve {hloserve_s:.2f} s, ratio {hloserve_s / jax_s:.2f}")


if __name__ == "__main__":
    main()
