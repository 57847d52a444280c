"""Size, error and speed of each form of SmolLM2-1.7B, beside llama.cpp's on the GGUF files.

The reference is hloserve on the exact weights. Both engines are scored on the second half of each
512-token chunk, which is llama-perplexity's method. Neither samples while it is timed. Results
stay in --folder, and only those that are missing are measured.
"""

import argparse
import functools
import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from benchmarks import gguf_error, gguf_types
from hloserve.hlo_tools import SessionOptions
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime.execution.session import Session
from tests.models.greedy import log_softmax

CHUNK = gguf_error.CHUNK
OURS: dict[str, dict[str, Any]] = {
    "exact": {},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4", "calibration": "self"},
    "int4-none": {"quantization": "int4", "calibration": "none"},
}
GGUF = ("f16", "q8_0", "q4_k_m+i", "iq4_xs+i")
ROWS = [*OURS, *GGUF[2:], *(f"llama.cpp-{type}" for type in GGUF)]
TEXTS = ("prose", "code")


class Row:
    def __init__(self, name: str, args: argparse.Namespace, stack: ExitStack) -> None:
        self._name, self._args, self._stack = name, args, stack
        self._is_peer, type = name.startswith("llama.cpp-"), name.removeprefix("llama.cpp-")
        self._model = args.peers / (args.model if name in OURS else f"{args.model}-{type}.gguf")

    def cells(self) -> list[str]:
        cells = [self._name, f"{self._kept('bytes', self._bytes) / 1e6:,.0f}"]
        for text in () if self._name in ("exact", "llama.cpp-f16") else TEXTS:
            kl, loss, noise = self._kept(text, functools.partial(self._errors, text))
            cells += [f"{kl:.4f}", f"{np.expm1(loss):+.1%} ± {noise:.1%}"]
        cells += [""] * (6 - len(cells))
        rates = [] if self._args.untimed else self._kept("rates", self._rates)
        return cells + [f"{rate:.1f}" for rate in rates]

    @functools.cached_property
    def _session(self) -> Session:
        chosen = OURS.get(self._name, {})
        options = SessionOptions(num_blocks=16, threads=self._args.threads, **chosen)
        return self._stack.enter_context(Session(resolve_bundle(str(self._model)), options))

    def _kept(self, what: str, measure: Callable[[], Any]) -> Any:
        if not (path := self._args.folder / f"{self._name}.{what}.json").exists():
            path.write_text(json.dumps(measure()))
        return json.loads(path.read_text())

    def _bytes(self) -> int:
        return self._model.stat().st_size if self._is_peer else self._session.weight_bytes

    def _rates(self) -> list[float]:
        if self._is_peer:
            return gguf_types.llama_cpp(self._model, self._args.peers)
        return list(gguf_types.hloserve(self._session))

    def _errors(self, text: str) -> list[float]:
        """The mean KL divergence, the mean extra loss, and that one's standard error."""
        args, file = self._args, getattr(self._args, text)
        tokenizer = Tokenizer.from_file(str(args.peers / args.model / "tokenizer.json"))
        ids = tokenizer.encode(file.read_text("utf-8")).ids[: args.chunks * CHUNK]
        chunks = np.reshape(ids, (args.chunks, CHUNK))
        if not (reference := args.folder / f"exact.{text}.npy").exists():
            with ExitStack() as stack:
                np.save(reference, gguf_error.logits(Row("exact", args, stack)._session, chunks))
        if self._is_peer:
            seen, logits = gguf_error.llama_cpp(self._model, args.peers, file, args.chunks)
            np.testing.assert_array_equal(seen, chunks)
        else:
            logits = gguf_error.logits(self._session, chunks)
        wanted = log_softmax(np.load(reference))
        gaps = wanted - log_softmax(logits)
        losses = gaps[range(len(gaps)), chunks[:, CHUNK // 2 + 1 :].ravel()]
        kl = np.einsum("ij,ij->i", np.exp(wanted), gaps).mean()
        return [float(kl), float(losses.mean()), float(losses.std() / len(losses) ** 0.5)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--model", default="smol-1.7b")
    for text in TEXTS:
        parser.add_argument(f"--{text}", type=Path, required=True, help="that the model never saw")
    parser.add_argument("--chunks", type=int, default=4)
    parser.add_argument("--threads", type=int, help="for hloserve")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--untimed", action="store_true")
    args = parser.parse_args()
    args.folder.mkdir(exist_ok=True)
    print("| Form | MB | KL, prose | Perplexity | KL, code | Perplexity | Prefill | Decode |")
    for name in args.only:
        with ExitStack() as stack:
            print("| " + " | ".join(Row(name, args, stack).cells()) + " |", flush=True)


if __name__ == "__main__":
    main()
