"""What hloserve and llama.cpp add to the error of a GGUF file of SmolLM2.

The reference is float32 transformers on the file's own values. Both engines are scored on the
second half of each 512-token chunk, by the KL divergence over the reference's 64 likeliest tokens,
since llama-perplexity saves only the likely ones exactly.
"""

import argparse
import tempfile
from pathlib import Path

import gguf
import numpy as np

from benchmarks.llama_cpp import run
from hloserve.hlo_tools import SessionOptions
from hloserve.models.resolve import resolve_bundle
from hloserve.runtime.execution.batch import BatchRow
from hloserve.runtime.execution.session import Session
from tests.models.greedy import log_softmax

CHUNK, LIKELIEST = 512, 64


def llama_cpp(file: Path, peers: Path, text: Path, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The chunks' tokens, and its log-probabilities."""
    with tempfile.NamedTemporaryFile() as saved:
        flags = ["-f", text, "-c", CHUNK, "--chunks", count, "--no-escape"]
        run(peers / "bin/llama-perplexity", "-m", file, *flags, "--save-all-logits", saved.name)
        data = Path(saved.name).read_bytes()
    ids = np.frombuffer(data, np.int32, count * CHUNK, 20).reshape(-1, CHUNK)
    words = np.frombuffer(data, np.uint16, offset=20 + ids.nbytes)
    rows = words.reshape(count * (CHUNK // 2 - 1), -1)
    scale, least = rows[:, :4].view(np.float32).T[..., None]
    return ids, rows[:, 4:] * scale + least


def logits(session: Session, chunks: np.ndarray) -> np.ndarray:
    rows = []
    for ids in chunks.tolist():
        session.run([BatchRow(ids[: CHUNK // 2], 0, range(16), 0)])
        for start in range(CHUNK // 2, CHUNK - 1, 51):
            row = BatchRow(ids[start : start + 51], start, range(16), 51)
            rows.append(np.array(session.run([row]))[:51])
    return np.concatenate(rows)


def hloserve(file: Path, chunks: np.ndarray) -> np.ndarray:
    with Session(resolve_bundle(str(file)), SessionOptions(num_blocks=16)) as session:
        return logits(session, chunks)


def reference(file: Path, checkpoint: Path, chunks: np.ndarray) -> np.ndarray:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            tensor = tensors[names.get_name(name, [".weight"]) or name]
            values = gguf.dequantize(tensor.data, tensor.tensor_type)
            if "q_proj" in name or "k_proj" in name:
                values = values.reshape(
                    -1, model.config.head_dim // 2, 2, values.shape[1]
                ).swapaxes(1, 2)
            weight.copy_(torch.tensor(values.reshape(weight.shape)))
        return model(torch.tensor(chunks)).logits[:, CHUNK // 2 : -1].flatten(0, 1).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--chunks", type=int, default=2)
    parser.add_argument("files", nargs="+", help="in the peers folder, such as smol-q4_0")
    args = parser.parse_args()
    for name in args.files:
        file = args.peers / f"{name}.gguf"
        chunks, theirs = llama_cpp(file, args.peers, args.text, args.chunks)
        exact = reference(file, args.peers / name.rpartition("-")[0], chunks)
        likely = np.argpartition(-exact, LIKELIEST)[:, :LIKELIEST]
        wanted, *others = (
            log_softmax(np.take_along_axis(each, likely, 1).astype(float))
            for each in (exact, hloserve(file, chunks), theirs)
        )
        a, b = ((np.exp(wanted) * (wanted - each)).sum(axis=1).mean() for each in others)
        print(f"{name}: hloserve {a:.5f}, llama.cpp {b:.5f}", flush=True)


if __name__ == "__main__":
    main()
