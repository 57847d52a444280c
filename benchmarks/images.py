"""The first token for one new image, against float32 transformers and llama-mtmd-cli.

Each time runs from the image's file to the token, with the model loaded and warm. llama.cpp's is
the longer of its log's times for the tower and for the prompt, so it took at least that long.
"""

import argparse
import re
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.llama_cpp import run
from hloserve import LLM, SamplingParams
from hloserve.common.machine import usable_cores

MODEL, QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "Describe this image."
FIRST, LOW = SamplingParams(max_tokens=1, temperature=0), {"detail": "low"}


def draw(path: Path, size: tuple[int, int], seed: int) -> Path:
    """No tile is like one of another seed."""
    noise = np.random.default_rng(seed).integers(-9, 10, (size[1], size[0], 3))
    image = Image.fromarray((noise + np.array([135, 200, 240])).astype(np.uint8))
    ImageDraw.Draw(image).text((20, 20), "FOR SALE", "darkred", ImageFont.load_default(56))
    image.save(path, quality=90)
    return path


def asking(path: Path, question: str = QUESTION) -> list[dict]:
    parts = [{"type": "image", "image": path}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


def timed(answer: Callable[[Path], object]) -> Callable[[Path], float]:
    def seconds(path: Path) -> float:
        start = time.perf_counter()
        answer(path)
        return time.perf_counter() - start

    return seconds


def transformers(model_name: str) -> Callable[..., object]:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_num_threads(usable_cores())
    processor = AutoProcessor.from_pretrained(model_name)
    model = AutoModelForImageTextToText.from_pretrained(model_name, dtype=torch.float32)

    def answer(path: Path, **settings: object) -> object:
        text = processor.apply_chat_template(asking(path), add_generation_prompt=True)
        inputs = processor(images=[Image.open(path)], text=text, return_tensors="pt", **settings)
        with torch.inference_mode():
            return model(**inputs, logits_to_keep=1).logits.argmax()

    return answer


def llama_cpp(program: Path, model: Path, projector: Path) -> Callable[[Path], float]:
    def seconds(path: Path) -> float:
        command = [program, "-m", model, "--mmproj", projector, "--image", path, "-p", QUESTION]
        command += ["-n", 1, "-t", usable_cores(), "-c", 4096, "--no-warmup", "-lv", 4]
        log = run(*command).stderr
        encoding = re.findall(r"batch encoding done in (\d+) ms", log)
        (reading,) = re.findall(r"prompt eval time =\s*([\d.]+) ms", log)
        print(f"llama.cpp encodes for {sum(map(int, encoding))} ms, and reads for {reading} ms")
        return max(sum(map(int, encoding)), float(reading)) / 1000  # the two may overlap

    return seconds


def beside_a_stream(llm: LLM, path: Path) -> None:
    """What an image costs a reply that is under way."""
    image = threading.Thread(target=llm.chat, args=(asking(path), FIRST))
    times = []
    with llm.stream("1, 2,", SamplingParams(max_tokens=4000, ignore_eos=True)) as stream:
        for count, _ in enumerate(stream):
            times.append(time.perf_counter())
            if count == 100:
                image.start()
            elif count > 100 and not image.is_alive():
                break
    gaps = [1000 * (later - earlier) for earlier, later in pairwise(times)]
    print(
        f"beside a stream: the image takes {times[-1] - times[100]:.2f} s; the stream's tokens are "
        f"{statistics.mean(gaps[100:]):.0f} ms apart, not {statistics.mean(gaps[:100]):.0f}, "
        f"and at most {max(gaps[100:]):.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--size", type=int, nargs=2, default=(640, 480))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama_cpp", type=Path, nargs=3, metavar=("PROGRAM", "GGUF", "MMPROJ"))
    parser.add_argument("--quantization")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(args.model, speculative="off", quantization=args.quantization) as llm,
    ):
        small, peer = draw(Path(folder, "small.jpg"), (64, 64), 0), transformers(args.model)
        peer(small, do_image_splitting=False)
        llm.chat([{"role": "user", "content": [asking(small)[0]["content"][0] | LOW]}], FIRST)
        ways = {"hloserve": timed(lambda path: llm.chat(asking(path), FIRST))}
        ways["a second question"] = timed(lambda path: llm.chat(asking(path, "Colours?"), FIRST))
        ways["transformers"] = timed(peer)
        ways |= {"llama.cpp": llama_cpp(*args.llama_cpp)} if args.llama_cpp else {}
        paths = [draw(Path(folder, f"{n}.jpg"), args.size, n) for n in range(args.rounds)]
        rounds = [{name: way(path) for name, way in ways.items()} for path in paths]
        best = {name: min(each[name] for each in rounds) for name in ways}
        for name, seconds in best.items():
            print(f"{name:18} {seconds:6.2f} s  {seconds / best['hloserve']:.2f}x")
        beside_a_stream(llm, draw(Path(folder, "wide.jpg"), (640, 160), args.rounds))


if __name__ == "__main__":
    main()
