"""`hloserve chat`."""

import sys
from collections.abc import Iterator

from absl import flags

from hloserve.cli.flags import SAMPLING
from hloserve.cli.loading import load_llm
from hloserve.cli.terminal import show_reply
from hloserve.common.errors import HloserveError
from hloserve.runtime.requests.sampling_params import SamplingParams
from hloserve.serving.prompt.prompts import Chat


def run(values: flags.FlagValues) -> None:
    params = SamplingParams(**SAMPLING.given(values))
    opening = [{"role": "system", "content": values.system}] if values.system else []
    with load_llm(values, chat_template=values.chat_template) as llm:
        if not llm.jobs.model.templates:
            raise HloserveError(
                f"{values.model} has no chat template; use `hloserve generate`, or give one with "
                "--chat_template=FILE"
            )
        history = opening
        for line in _typed_lines():
            if line == "/clear":
                history = opening
                continue
            asked = [*history, {"role": "user", "content": line}]
            try:
                answer = show_reply(llm.stream(Chat(asked), params))
                history = [*asked, {"role": "assistant", "content": answer}]
            except HloserveError as error:
                print(f"hloserve: {error}. /clear starts a new conversation.", file=sys.stderr)
            except KeyboardInterrupt:  # drops this turn, and keeps the conversation
                print()


def _typed_lines() -> Iterator[str]:
    if sys.stdin.isatty():
        import readline  # noqa: F401  # gives `input` editing and history

        print("/clear forgets the conversation, Ctrl-C stops a reply, and /exit or Ctrl-D ends.")
    try:
        while (line := input("> " if sys.stdin.isatty() else "").strip()) != "/exit":
            if line:
                yield line
    except EOFError:
        return
