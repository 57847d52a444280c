"""Indexes hloserve's own manual, and searches it through the `openai` client.

hloserve serve --model=sentence-transformers/all-MiniLM-L6-v2
python examples/search_docs.py "How do I keep the KV cache across restarts?"
"""

import argparse
from pathlib import Path

import numpy as np
from openai import OpenAI

parser = argparse.ArgumentParser()
parser.add_argument("question")
parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
args = parser.parse_args()
client = OpenAI(base_url=args.url, api_key="none")
model = client.models.list().data[0].id


def embed(texts: list[str], kind: str) -> np.ndarray:
    more = {"prompt_name": kind, "truncate_prompt_tokens": -1}
    reply = client.embeddings.create(model=model, input=texts, extra_body=more)
    return np.array([each.embedding for each in reply.data])


passages = [
    (path.name, text)
    for path in sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    for text in path.read_text("utf-8").split("\n\n")
    if len(text) > 80 and not text.startswith("```")
]
index = embed([text for _, text in passages], "document")
cosines = index @ embed([args.question], "query")[0]
for best in np.argsort(-cosines)[:3]:
    name, text = passages[best]
    print(f"{cosines[best]:.2f} {name}\n{text[:300]}\n")
