"""Turns a prompt and its parameters into a request for the engine."""

import functools
import reprlib
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from hloserve.common.errors import HloserveError, too_long
from hloserve.runtime.requests.request import BadWordIds, Constraint, Request
from hloserve.runtime.requests.sampling_params import SamplingParams
from hloserve.runtime.requests.tiles import Tile
from hloserve.serving.dialects.forms import Dialect
from hloserve.serving.dialects.reasoning import Thinking
from hloserve.serving.grammar.structured_outputs import StructuredOutputs
from hloserve.serving.images.options import ImageOptions
from hloserve.serving.prompt.preparation import HasImages, Preparation
from hloserve.serving.prompt.prompts import Chat, ChatPrompt, Prompt
from hloserve.serving.prompt.text_model import TextModel
from hloserve.serving.reply.budget import ThinkingBudget
from hloserve.serving.reply.reader import Job, ReplyText
from hloserve.serving.text.stops import StopStrings

if TYPE_CHECKING:  # Jinja and llguidance are imported by the first request that needs them
    from hloserve.hlo_tools.image_layout import ImageLayout
    from hloserve.serving.grammar.compiler import GrammarCompiler, Matcher
    from hloserve.serving.prompt.chat_template import ChatTemplate


class JobBuilder:
    """Safe to share between threads."""

    def __init__(
        self,
        model: TextModel,
        vocab_size: int,
        max_model_len: int,
        max_tokens: int | None,
        pool_tokens: int,
        image_layout: ImageLayout | None = None,
        image_options: ImageOptions | None = None,
    ) -> None:
        self.model = model
        self.image_layout, self._image_options = image_layout, image_options or ImageOptions()
        self.max_model_len = max_model_len
        self.default_max_tokens = max_tokens or model.generation.max_new_tokens
        self._longest = min(max_model_len, pool_tokens)
        self.vocab_size = vocab_size
        self._eos_ids = [token_id for token_id in model.eos_ids if token_id < vocab_size]
        # The model cannot make a token past its vocabulary, so there is nothing to forbid.
        self._bad_word_ids = [w for w in model.generation.bad_word_ids if max(w) < vocab_size]
        self._biases = {i: b for i, b in model.generation.logit_bias.items() if i < vocab_size}
        self._template = functools.cache(self._compile_template)
        self._control_ids = functools.cache(self._find_control_ids)
        self._grammars: dict[frozenset[int], GrammarCompiler] = {}  # by their control tokens
        self._grammars_lock = threading.Lock()

    def build(
        self,
        prompt: Prompt,
        params: SamplingParams,
        cache_salt: str | None = None,
        add_special_tokens: bool | None = None,
        *,
        priority: int = 0,
        lora: str | None = None,
        preparation: Preparation | None = None,
    ) -> Job:
        """Prompts that are built with one `preparation` share all that their `params` cost."""
        shared = preparation or Preparation()
        token_ids, reply, tiles = self.encode(
            prompt, self.max_model_len, add_special_tokens, shared
        )
        if params.thinking_token_budget is not None and not isinstance(prompt, Chat):
            raise HloserveError(
                "thinking_token_budget needs messages, since a plain prompt's reply is not parsed; "
                "leave it out, or use chat"
            )
        control_ids = self._control_ids(reply.dialect, reply.tools is not None)
        words, stop = params.bad_words, (*params.stop, *self.model.generation.stops)
        make_constraint = self._constraint(params, reply, control_ids, shared)
        if self._biases:
            # Keeping `params` keeps its id from being used again.
            _, params = shared.once(("biases", id(params)), lambda: (params, self._biased(params)))
        request = Request(
            token_ids,
            self._with_defaults(params, len(token_ids), is_free=make_constraint is None),
            eos_token_ids=self._eos_ids,
            cache_salt=cache_salt,
            priority=priority,
            lora=lora,
            tiles=tiles,
            bad_word_ids=shared.once(("bad_words", words), lambda: self._spellings(words, shared)),
            make_constraint=make_constraint,
        )
        hidden_ids = control_ids if params.skip_special_tokens else ()
        stops = shared.once(("stop", stop), lambda: StopStrings(stop))
        job = Job(
            request,
            self.model.tokenizer,
            hidden_ids,
            stops,
            reply.thinking,
            reply.tools,
            reply.dialect,
        )
        hooked = replace(
            request,
            make_stop_check=(lambda _: ReplyText(job)) if stop else None,
            make_constraint=self._within_budget(job) or make_constraint,
        )
        return replace(job, request=hooked)

    def render(self, chat: Chat, preparation: Preparation) -> ChatPrompt:
        has_own = bool(chat.tools) and "tool_use" in self.model.templates
        template = self._template("tool_use" if has_own else "default")
        return template.render(chat, preparation.check_wanted)

    def room(self, prompt_length: int) -> int:
        """The most tokens that a reply can have."""
        return self._longest - prompt_length

    def encode(
        self, prompt: Prompt, limit: int, add_special_tokens: bool | None, preparation: Preparation
    ) -> tuple[list[int], ChatPrompt, Sequence[Tile]]:
        """A prompt's tokens, what its reply may hold, and its images' tiles.

        Text far past `limit` is refused.
        """
        preparation.check_wanted()
        reply = ChatPrompt("")
        if isinstance(prompt, Chat):
            reply = self.render(prompt, preparation)
            text = reply.text
        elif isinstance(prompt, str):
            text = prompt
        elif isinstance(prompt, Iterable) and not isinstance(prompt, bytes | Mapping):
            return list(prompt), reply, ()
        else:
            raise HloserveError(f"prompt is {reprlib.repr(prompt)}; give text, ids or a Chat")
        if not text:
            raise HloserveError("prompt is empty; give some text")
        if self.model.tokenizer.is_far_over(text, limit):
            raise too_long(f"prompt has over {limit:,} tokens", self.max_model_len)
        preparation.check_wanted()
        if add_special_tokens is None:
            add_special_tokens = not isinstance(prompt, Chat)  # a template writes its own
        tokenizer, layout = self.model.tokenizer, self.image_layout
        if not (layout and reply.images):
            return tokenizer.encode(text, add_special_tokens=add_special_tokens), reply, ()
        if not preparation.may_be_slow:
            raise HasImages
        from hloserve.serving.images.reader import fill_slots, place_tiles, read_images

        images = read_images(reply.images, layout, self._image_options, limit, preparation)
        marked = tokenizer.encode(fill_slots(text, images), add_special_tokens=add_special_tokens)
        token_ids, tiles = place_tiles(marked, tokenizer.token_id(layout.token), images)
        return token_ids, reply, tiles

    def _compile_template(self, name: str) -> ChatTemplate:
        from hloserve.serving.prompt.chat_template import ChatTemplate

        if name not in self.model.templates:
            raise HloserveError(
                "the model has no chat template, so it cannot take messages; send a plain prompt, "
                "or give a template with --chat_template=FILE"
            )
        source = self.model.templates[name]
        if not source.text.strip():
            raise HloserveError(
                f"the chat template in the model's {source.file_name} is empty; restore it, or "
                "give a template with --chat_template=FILE"
            )
        return ChatTemplate(
            source.text, self.model.tokenizer, self.image_layout.slot if self.image_layout else None
        )

    def _with_defaults(self, params: SamplingParams, length: int, is_free: bool) -> SamplingParams:
        """`length` is the prompt's. The model's least length is only for text with no grammar."""
        generation, room = self.model.generation, self.room(length)
        defaults = dict(generation.sampling_defaults)
        most = self.default_max_tokens or (generation.max_length or 0) - length
        if most > 0:
            defaults["max_tokens"] = max(min(most, room), params.min_tokens, 1)
        params = params.with_defaults(defaults)
        least = min(generation.min_tokens(length), room)
        if params.min_tokens or least <= 0 or not is_free:
            return params
        most = least if params.max_tokens is None else params.max_tokens
        return params.with_numbers({"min_tokens": min(least, most)})

    def _biased(self, params: SamplingParams) -> SamplingParams:
        return replace(params, logit_bias={**self._biases, **(params.logit_bias or {})})

    def _spellings(self, words: Sequence[str], preparation: Preparation) -> BadWordIds:
        """A word has other tokens after a space."""
        texts = {text for word in words for text in (word, word.lstrip(), " " + word.lstrip())}
        spellings = list(self._bad_word_ids)
        for text in sorted(text for text in texts if text.strip() or text in words):
            preparation.check_wanted()
            spellings.append(tuple(self.model.tokenizer.encode_part(text)))
        return BadWordIds(spellings)

    def _find_control_ids(self, dialect: Dialect, with_calls: bool) -> frozenset[int]:
        return self.model.control_ids_outside(dialect.texts(with_calls))

    def _within_budget(self, job: Job) -> Callable[[int], Constraint] | None:
        budget, form = job.request.params.thinking_token_budget, job.dialect.thought
        if budget is None or form is None or job.thinking is Thinking.OVER:
            return None
        closing_ids = self.model.tokenizer.encode_part(form.closing)
        grammar = job.request.make_constraint
        return lambda index: ThinkingBudget(
            ReplyText(job), budget, closing_ids, grammar(index) if grammar else None
        )

    def _constraint(
        self,
        params: SamplingParams,
        reply: ChatPrompt,
        control_ids: frozenset[int],
        preparation: Preparation,
    ) -> Callable[[int], Constraint] | None:
        asked, tools = params.structured_outputs, reply.tools
        if asked is None and not (tools and tools.enforced):
            return None
        from hloserve.serving.grammar.compiler import GrammarCompiler

        with self._grammars_lock:
            if control_ids not in self._grammars:
                self._grammars[control_ids] = GrammarCompiler(
                    self.model.tokenizer, self.vocab_size, self._eos_ids, control_ids
                )

        def compile_start() -> tuple[Matcher, object]:
            structure = None if asked is None else StructuredOutputs.of(asked)
            start = self._grammars[control_ids].compile_reply(structure, reply, preparation)
            return start, (asked, tools)  # keeps their ids

        key = "grammar", id(asked), id(tools), reply.thinking, reply.dialect
        start, _ = preparation.once(key, compile_start)
        return lambda _: start.fork()
