"""Renders a model's chat template in a sandbox, and keeps the user's text from becoming control."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hloserve.common.errors import HloserveError
from hloserve.serving import limits
from hloserve.serving.dialects.forms import CallForm
from hloserve.serving.dialects.reasoning import Thinking
from hloserve.serving.dialects.reply_parser import ToolUse
from hloserve.serving.dialects.table import PLAIN_CALLS, TEXT_TAGS, THOUGHT_FORMS
from hloserve.serving.prompt.evidence import find_conventions
from hloserve.serving.prompt.history import Turn, as_plain_turns, telling_tools
from hloserve.serving.prompt.image_parts import ImageMarks, with_parts
from hloserve.serving.prompt.jinja import compile_template
from hloserve.serving.prompt.messages import normalize_messages
from hloserve.serving.prompt.prompts import Chat, ChatPrompt
from hloserve.serving.prompt.tools import Tool, plan_tool_use, with_json_schemas
from hloserve.serving.text.tokenizer import Tokenizer

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")


class ChatTemplate:
    """One template, with the conventions for tools and reasoning that its output shows."""

    def __init__(self, source: str, tokenizer: Tokenizer, image_slot: str | None = None) -> None:
        """`image_slot` is what it should write for an image, if the model reads any."""
        self._source, self._image_slot = source, image_slot
        self._tokenizer = tokenizer
        self._template = compile_template(source)
        self._needs_parts = False  # while the next line renders its sample
        self._needs_parts = image_slot is not None and not self._shows_plain_content()
        self.conventions = find_conventions(lambda context: "".join(self._pieces(context)))
        controls = {
            token
            for token_id, token in tokenizer.added_tokens.items()
            if token_id in tokenizer.special_ids or (token in source and not token.isspace())
        }
        self._controls = sorted(token for token in controls - TEXT_TAGS if len(token) > 1)
        self._folded = set(map(tokenizer.fold, self._controls))
        self._control_starts = {token[:n] for token in self._folded for n in range(1, len(token))}
        self._first_chars = {token[0] for token in self._folded}
        self._longest = max(map(len, self._folded), default=0)

    def render(self, chat: Chat, check_wanted: Callable[[], None] = lambda: None) -> ChatPrompt:
        """`check_wanted` is called as the work goes on, and raises to stop it."""
        variables = chat.chat_template_kwargs or {}
        if not isinstance(variables, Mapping) or variables.keys() & _OWN_VARIABLES:
            own = ", ".join(_OWN_VARIABLES)
            raise HloserveError(f"chat_template_kwargs must be an object that sets none of {own}")
        marks = ImageMarks(self._image_slot is not None)
        messages = normalize_messages(chat.messages, "developer" in self._source, marks)
        tools = with_json_schemas(chat.tools)
        limits.check_values(
            "messages, tools and chat_template_kwargs", [*messages, tools, variables]
        )
        use = plan_tool_use(tools, chat.tool_choice, chat.parallel_tool_calls)
        dialect = replace(self.conventions.dialect, calls=self._call_form(use))
        messages, tools, variables = self._as_text([messages, tools, variables], check_wanted)
        end_mark = secrets.token_hex(16)
        begun = messages[-1]["content"]
        if chat.continue_final_message:
            messages[-1]["content"] += end_mark + " "  # the space shows whether the template trims
        messages, tools = self._with_tools(messages, tools, dialect.calls if use else None)
        messages, images = marks.as_parts(messages)
        context = variables | {
            "messages": messages,
            "tools": tools or None,
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
        }
        pieces = []
        for piece in self._pieces(context):
            check_wanted()
            pieces.append(piece)
        text, form = self._without_idle_breakers("".join(pieces)), dialect.thought
        if images and (count := text.count(self._image_slot or "")) != len(images):
            raise HloserveError(
                f"the chat template shows {count} of the {len(images)} images; put each in a "
                "user's message"
            )
        if not chat.continue_final_message:
            # A variable that the samples did not set may have opened a thought.
            opened = (f for f in THOUGHT_FORMS.values() if Thinking.after(text, f) is Thinking.OPEN)
            form = form or next(opened, None)
            return ChatPrompt(
                text, Thinking.after(text, form), replace(dialect, thought=form), use, images
            )
        text, found, rest = text.rpartition(end_mark)
        if not found:
            raise HloserveError("continue_final_message: the chat template drops the last message")
        is_open = form and form.opening in begun and form.closing not in begun
        thinking = Thinking.OPEN if is_open else Thinking.OVER
        return ChatPrompt(
            text if rest.startswith(" ") else text.rstrip(), thinking, dialect, use, images
        )

    def render_as_given(self, messages: Sequence[Turn], variables: Mapping[str, Any]) -> str:
        """For a template with roles of its own, such as a reranker's."""
        context = {**variables, "messages": self._as_text(messages, lambda: None)}
        return self._without_idle_breakers("".join(self._pieces(context)))

    def _call_form(self, use: ToolUse | None) -> CallForm | None:
        form = self.conventions.dialect.calls
        if not use:
            return form
        # The model would answer in a form that no row reads, unless a grammar stops it.
        if not form and self.conventions.writes_calls and not use.required:
            raise HloserveError(
                "tools were given, but the model's chat template writes calls in a form that "
                'hloserve cannot read; set tool_choice to "required", "none" or one function'
            )
        for name in use.schemas:
            if form and not form.can_name(name):
                raise HloserveError(
                    f"the tool name {name!r:.80} cannot stand in this model's form of call; use "
                    "only letters, digits, _ and -"
                )
        return form or PLAIN_CALLS

    def _with_tools(
        self, turns: list[Turn], tools: Sequence[Tool] | None, form: CallForm | None
    ) -> tuple[list[Turn], Sequence[Tool] | None]:
        """What the template is given. `form` is that of the calls that the reply may make."""
        known = self.conventions
        if form and not known.dialect.calls:
            return telling_tools(as_plain_turns(turns), tools or (), form, known.has_system), None
        if not known.writes_calls and any("tool_calls" in turn for turn in turns):
            turns = as_plain_turns(turns)
        if form and not known.shows_tools:
            turns = telling_tools(turns, tools or (), form, known.has_system)
        return known.needs.adapt(turns), known.needs.adapt_tools(tools)

    def _shows_plain_content(self) -> bool:
        """Some templates for images take only lists of parts, and drop a string in silence."""
        with suppress(HloserveError):
            sample = {"messages": [{"role": "user", "content": "Sample text"}]}
            return "Sample text" in "".join(self._pieces(sample))
        return False

    def _pieces(self, context: Mapping[str, Any]) -> Iterator[str]:
        if self._needs_parts:
            context = {**context, "messages": list(map(with_parts, context["messages"]))}
        try:
            yield from self._template.generate(
                {"documents": None, **self._tokenizer.named_tokens, **context}
            )
        except Exception as error:  # a template is foreign code, and may raise anything
            reason = str(error).replace(self._tokenizer.breaker, "")
            raise HloserveError(f"the chat template refused the messages: {reason:.300}") from None

    def _without_idle_breakers(self, text: str) -> str:
        """A breaker changes how some tokenizers find added tokens, so it stays only if needed."""
        if self._tokenizer.breaker not in text:
            return text
        plain = text.replace(self._tokenizer.breaker, "")
        folded, fold = self._tokenizer.fold(plain), self._tokenizer.fold
        is_safe = all(folded.count(fold(token)) == text.count(token) for token in self._controls)
        return plain if is_safe else text

    def _as_text(self, value: Any, check_wanted: Callable[[], None]) -> Any:
        """A copy of JSON-like data in which no string spells a control token."""
        if isinstance(value, str):
            check_wanted()
            return self._break_controls(value)
        if isinstance(value, Mapping):
            return dict(self._as_text(list(value.items()), check_wanted))
        if isinstance(value, list | tuple):
            return [self._as_text(item, check_wanted) for item in value]
        return value

    def _break_controls(self, text: str) -> str:
        folded = self._tokenizer.fold(text)
        if not any(char in folded for char in self._first_chars):
            return text
        breaker, end = self._tokenizer.breaker, folded.rstrip()[-self._longest :]
        spells_one = any(token in folded for token in self._folded)
        if spells_one:
            for token in self._controls:
                text = text.replace(token, token[0] + breaker + token[1:])
        # Half a token at the end could be finished by the next string that the template writes.
        # And with a breaker anywhere, what only normalizes into a token stays text too.
        if spells_one or any(end[i:] in self._control_starts for i in range(len(end))):
            kept = text.rstrip()
            return kept + breaker + text[len(kept) :]
        return text
