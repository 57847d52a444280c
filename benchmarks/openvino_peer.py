"""One timing of OpenVINO GenAI on a GGUF file, for llama_cpp.py. Runs in its own environment."""

import json
import sys

import numpy as np
import openvino
import openvino_genai


def main() -> None:
    gguf, (threads, prompt_tokens, new_tokens) = sys.argv[1], map(int, sys.argv[2:])
    pipeline = openvino_genai.LLMPipeline(gguf, "CPU", INFERENCE_NUM_THREADS=threads)
    random = np.random.default_rng(0)
    for length, count in ((32, 4), (prompt_tokens, new_tokens)):  # the first warms it up
        ids = openvino.Tensor(random.integers(10, 40_000, (1, length)))
        metrics = pipeline.generate(ids, max_new_tokens=count, ignore_eos=True).perf_metrics
    prefill, decode = 1e3 * prompt_tokens / metrics.get_ttft().mean, 1e3 / metrics.get_tpot().mean
    print(json.dumps({"prefill": prefill, "decode": decode}))


if __name__ == "__main__":
    main()
