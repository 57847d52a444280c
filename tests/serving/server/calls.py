"""Short forms of the `openai` client's calls. Fields that it does not know go in `extra_body`."""

import pytest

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
