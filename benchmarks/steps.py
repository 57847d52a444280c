"""Times bare steps of sessions that differ in one thing, in turns, and prints their ratios."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest import mock

from benchmarks import SMOL
from benchmarks.plain_model import export_plainly
from benchmarks.random_checkpoint import write_random_checkpoint
from hloserve.hlo_tools import SessionOptions
from hloserve.kernels.cpu import library
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime.execution.batch import BatchRow
from hloserve.runtime.execution.session import Session
from tests.checkpoints import write_checkpoint
from tests.plain_program import PlainModel

Variants = Iterable[tuple[str, Path, SessionOptions]]  # each is opened before the next is made
FUSIONS = ("fuse_gating", "fuse_rotary", "fuse_qkv", "fold_norms", "fold_residuals")


def compare(sessions: Mapping[str, Session], tokens: int, seconds: float) -> None:
    """Each session's step time over the first's, as the median of many rounds."""
    row = BatchRow([n % 256 for n in range(tokens)], 0, range(-(-tokens // 16)), 1)
    rounds: list[list[float]] = []
    end_s = time.perf_counter() + seconds
    while len(rounds) < 4 or time.perf_counter() < end_s:
        rounds.append([step_s(session, row) for session in sessions.values()])
    for index, name in enumerate(sessions):
        time_ms = 1e3 * statistics.median(times[index] for times in rounds[1:])
        ratio = statistics.median(times[index] / times[0] for times in rounds[1:])
        print(f"{tokens:4} tokens  {name:28}{time_ms:9.2f} ms {ratio:7.3f}×")


def step_s(session: Session, row: BatchRow) -> float:
    start_s = time.perf_counter()
    session.run([row]).block_until_ready()
    return time.perf_counter() - start_s


def passes(bundle: Path, _: Path) -> Variants:
    off = {f"without {name}": (name,) for name in ("compress_weights", "select_early", *FUSIONS)}
    choices = {"every pass": (), **off, "without any fusion": FUSIONS}
    for name, names in choices.items():
        yield name, bundle, SessionOptions(disable_passes=names)


def builds(bundle: Path, _: Path) -> Variants:
    """The instruction sets that this processor runs, from the best down."""
    for build in reversed(library.supported_builds()):
        with mock.patch.object(library, "supported_builds", return_value=(build,)):
            yield build, bundle, SessionOptions(num_blocks=64)


def pool(bundle: Path, _: Path) -> Variants:
    return [(f"{n} blocks", bundle, SessionOptions(num_blocks=n)) for n in (32, 320, 3200)]


def foreign(_: Path, folder: Path) -> Variants:
    """Plain bf16 matmuls, for one token a step."""
    bundle = PlainModel("bfloat16", width=768, layers=6, vocab=32_000, tokens=1, requests=1).save(
        folder
    )
    bare = SessionOptions(disable_passes=("store_kv_as_bits", "lower_to_kernels"))
    return [("with the passes", bundle, SessionOptions()), ("without", bundle, bare)]


def plain(_: Path, folder: Path) -> Variants:
    """Qwen3-0.6B's shapes, built in and written in plain JAX."""
    write_random_checkpoint(folder, "qwen3-0.6b")
    bundles = {"built in": resolve_bundle(str(folder))}
    bundles["plain JAX"] = export_plainly(folder, folder / "plain")
    return [(name, bundle, SessionOptions(num_blocks=64)) for name, bundle in bundles.items()]


def experts(_: Path, folder: Path) -> Variants:
    for active, total in ((4, 16), (4, 64), (16, 64)):
        sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_hidden_layers": 2}
        sizes |= {"num_experts_per_tok": active, "num_experts": total}
        checkpoint = write_checkpoint(folder / f"{active}-{total}", "qwen3_moe", **sizes)
        yield f"{active} of {total} experts", resolve_bundle(str(checkpoint)), SessionOptions()


def main() -> None:
    kinds = {kind.__name__: kind for kind in (passes, builds, pool, foreign, plain, experts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--quantization")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1])
    parser.add_argument("--seconds", type=float, default=8)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        sessions = {}
        for name, bundle, options in kinds[args.kind](resolve_bundle(args.model), Path(folder)):
            options = replace(options, quantization=args.quantization, calibration="none")
            sessions[name] = stack.enter_context(Session(bundle, options))
        for tokens in args.tokens:
            compare(sessions, tokens, args.seconds)


if __name__ == "__main__":
    main()
