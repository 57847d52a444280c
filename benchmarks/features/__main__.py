"""Each feature through each interface, on a small and a ten times larger input.

It prints the bare engine's time, and every interface's time over that. The bare engine gets token
ids, and makes as many tokens with no feature on. All take turns, and each keeps its best round.
"""

import argparse
import math
import time

from benchmarks import SMOL
from benchmarks.features.rig import WAYS, Rig
from benchmarks.features.table import FEATURES, Feature


def best_seconds(rig: Rig, feature: Feature, size: int, rounds: int) -> dict[str, float]:
    """Every run has a load of its own, so that only what should be cached is."""
    best: dict[str, float] = {}
    counts: dict[str, int] = {}
    for number in range(rounds):
        for way in [way for way in WAYS if way in feature.make(size).ways]:
            if number == 0:
                feature.make(size).warm_up(rig, way)
            run = feature.make(size).prepare(rig, way)
            start_s = time.perf_counter()
            counts[way] = run()
            best[way] = min(best.get(way, math.inf), time.perf_counter() - start_s)
    if len(set(counts.values())) > 1:
        raise SystemExit(f"The interfaces did different work: {counts}")
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FEATURES, default=list(FEATURES))
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--vision", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--gguf", help="a file, for the rows that load one")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not args.gguf and (names := [name for name in args.only if "gguf" in name]):
        parser.error(f"give --gguf=FILE for {' and '.join(names)}, or choose rows with --only")
    print(f"| Row | Input | Engine, ms | {' | '.join(WAYS[1:])} |\n{'| --- ' * (len(WAYS) + 2)}|")
    with Rig(
        {kind: getattr(args, kind) for kind in ("model", "embedder", "vision", "gguf")}
    ) as rig:
        for name in args.only:
            feature, title = FEATURES[name], f"`{name}`"
            for size in (feature.size * scale for scale in args.scales):
                best = best_seconds(rig, feature, size, args.rounds)
                cells = [title, feature.input.format(f"{size:,}"), f"{1000 * best['Engine']:,.0f}"]
                cells += [f"{best[w] / best['Engine']:.2f}" if w in best else "" for w in WAYS[1:]]
                print(f"| {' | '.join(cells)} |".replace("|  ", "| "), flush=True)
                title = ""


if __name__ == "__main__":
    main()
