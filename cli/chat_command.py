"""`hloserve chat`."""

import bisect
import re
import sys

from absl import flags

from hloserve.cli.flags import SAMPLING
from hloserve.cli.loading import load_llm
from hloserve.cli.terminal import show_reply
from hloserve.cli.typing_in import typed_entries
from hloserve.common.errors import ContextLengthError, HloserveError
from hloserve.runtime.requests.sampling_params import SamplingParams
from hloserve.serving.llm import LLM
from hloserve.serving.prompt.prompts import Chat

_HELP = """\
/system TEXT  Sets the system message; with no text, removes it
/clear        Forgets the conversation
/help         Shows this
/exit         Ends, as Ctrl-D does
\"""           Opens and closes a message of several lines. A \\ at a line's end also goes on
Ctrl-C stops a reply. The up arrow brings back what you typed, also in earlier chats."""
_COMMAND = re.compile(r"(/[a-z?]+)(?:\s+(.*))?", re.DOTALL)


class Conversation:
    """It forgets its oldest turns when the context is nearly full."""

    def __init__(self, llm: LLM, params: SamplingParams, system: str | None) -> None:
        self._llm = llm
        self._params = params
        self.system = system
        self.turns: list[tuple[str, str]] = []  # each question, with its answer

    def ask(self, question: str) -> None:
        forgotten = self._too_many(question)
        stream = self._llm.stream(self._chat(question, forgotten), self._params)
        if forgotten:
            _tell(f"the context is full, so the oldest {forgotten:,} of the turns are forgotten")
        self.turns = [*self.turns[forgotten:], (question, show_reply(stream))]

    def _too_many(self, question: str) -> int:
        """Forgetting makes the model read the rest again, so it frees room for several turns."""
        context = self._llm.jobs.room(0)
        reply = min(self._llm.jobs.default_max_tokens or context, context // 4)
        if self._room(question, 0) >= reply:
            return 0
        counts = range(len(self.turns))
        return bisect.bisect_left(counts, context // 2, key=lambda n: self._room(question, n))

    def _room(self, question: str, forgotten: int) -> int:
        try:
            job = self._llm.jobs.build(self._chat(question, forgotten), self._params)
        except ContextLengthError:
            return -sys.maxsize
        return self._llm.jobs.room(len(job.request.prompt_token_ids))

    def _chat(self, question: str, forgotten: int) -> Chat:
        messages = [("system", self.system)] if self.system else []
        for asked, answer in self.turns[forgotten:]:
            messages += [("user", asked), ("assistant", answer)]
        messages.append(("user", question))
        return Chat([{"role": role, "content": text} for role, text in messages])


def run(values: flags.FlagValues) -> None:
    params = SamplingParams(**SAMPLING.given(values))
    with load_llm(values) as llm:
        llm.check_generates()
        if not llm.jobs.model.templates:
            raise HloserveError(
                f"{values.model} has no chat template; use `hloserve generate`, or give one with "
                "--chat_template=FILE"
            )
        if sys.stdin.isatty():
            print("/help lists the commands, and Ctrl-D ends.")
        _converse(Conversation(llm, params, values.system))


def _converse(conversation: Conversation) -> None:
    for text, is_quoted in typed_entries():
        command = None if is_quoted else _COMMAND.fullmatch(text)
        match command and command.groups():
            case "/exit", None:
                return
            case "/clear", None:
                conversation.turns = []
            case "/system", system:
                conversation.system = system
            case "/help" | "/?", _:
                print(_HELP)
            case name, None:
                _tell(f"{name} is no command; /help lists them")
            case _:
                try:
                    conversation.ask(text)
                except HloserveError as error:
                    _tell(str(error))
                except KeyboardInterrupt:  # drops this turn, and keeps the conversation
                    print()


def _tell(message: str) -> None:
    print(f"hloserve: {message}", file=sys.stderr)
