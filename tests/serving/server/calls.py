"""Short forms of the `openai` client's calls. Fields that it does not know go in `extra_body`."""

import pytest

from hloserve.serving.prompt.preparation import Preparation
from hloserve.serving.server.generation.jobs import build_jobs

# The client warns about the whole completions endpoint.
USES_COMPLETIONS = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def complete(server, prompt="Once", **fields):
    fields = {"max_tokens": 24, "ignore_eos": True} | fields
    stream = fields.pop("stream", False)
    return server.client.completions.create(
        model="tiny", prompt=prompt, stream=stream, extra_body=fields
    )


def chat(server, cue="", content="Hi", **fields):
    fields["chat_template_kwargs"] = {"cue": cue} | fields.get("chat_template_kwargs", {})
    messages = fields.pop("messages", [{"role": "user", "content": content}])
    stream = fields.pop("stream", False)
    return server.client.chat.completions.create(
        model="tiny", messages=messages, stream=stream, extra_body=fields
    )


def token_ids(server, prompt="Once", **fields):
    return complete(server, prompt, return_token_ids=True, **fields).choices[0].token_ids


def deltas(chunks, field="content"):
    return [
        getattr(choice.delta, field, None) or "" for chunk in chunks for choice in chunk.choices
    ]


def cued(cue, **fields):
    """The `extra_body` that sets off one of the scripted model's replies."""
    return {"extra_body": {"chat_template_kwargs": {"cue": cue}, **fields}}


def prompt_text(llm, body):
    """The prompt that a request's body means."""
    (job,) = build_jobs(llm.jobs, body, body.sampling_params(), Preparation())
    return llm.tokenizer.decode(job.request.prompt_token_ids)
