"""Turns texts, and pairs of them, into the tokens that an encoder takes."""

import functools
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

from hloserve.common.errors import HloserveError, too_long
from hloserve.hlo_tools.encoding import Encoding
from hloserve.serving.prompt.text_model import TextModel
from hloserve.serving.text.tokenizer import check_unicode

if TYPE_CHECKING:
    from hloserve.serving.prompt.chat_template import ChatTemplate

_GROUP = 256  # texts that are tokenised at once, between looks at whether the caller has left
# Models name the prompt of a text to be searched in several ways, and need not have either.
_SIDES = {"query": ("query",), "document": ("document", "passage", "corpus")}


class Tokens(NamedTuple):
    ids: list[int]
    type_ids: Sequence[int] = ()


class EncoderInput:
    """Safe to share between threads."""

    def __init__(self, model: TextModel, encoding: Encoding, max_model_len: int) -> None:
        self._model, self._encoding, self._max_model_len = model, encoding, max_model_len
        self._tokenizer = model.tokenizer
        self._template = None if encoding.template_variables is None else self._compile_template()

    def prompt(self, name: str | None) -> str:
        prompts = self._encoding.prompts
        if name is not None and name not in (*prompts, *_SIDES):
            known = ", ".join(dict.fromkeys([*_SIDES, *prompts]))
            raise HloserveError(f"prompt_name is {name!r:.80}; this model has {known}")
        names = (*_SIDES.get(name or "", [name]), self._encoding.default_prompt_name)
        return next((prompts[each] for each in names if each and each in prompts), "")

    def encode(
        self,
        items: Sequence[Sequence[str]],
        prompt: str,
        truncate: int | None,
        check_wanted: Callable[[], None],
    ) -> list[Tokens]:
        """Each item is one text, or else each is a pair. `truncate` is a length, or -1 for all."""
        longest, is_pair = self._max_model_len, bool(items) and len(items[0]) == 2
        cut_to = longest if truncate == -1 else truncate
        least = 1 + (len(self._ending) if self._template else self._tokenizer.num_added(is_pair))
        if cut_to is not None and (type(cut_to) is not int or not least <= cut_to <= longest):
            raise HloserveError(
                f"truncate_prompt_tokens is {truncate!r:.40}; give -1, or {least} to {longest:,}"
            )
        shorten, found = functools.cache(self._shortened), list[Tokens]()
        for start in range(0, len(items), _GROUP):
            check_wanted()
            group = items[start : start + _GROUP]
            if self._template:
                found += (self._framed([*map(shorten, pair)], prompt, cut_to) for pair in group)
            else:
                texts = [(shorten(prompt + first), *map(shorten, rest)) for first, *rest in group]
                plain = texts if is_pair else [text for (text,) in texts]
                encodings = self._tokenizer.encode_all(plain, cut_to)  # type: ignore[arg-type]
                found += (Tokens(each.ids, each.type_ids if is_pair else ()) for each in encodings)
            for index in range(start, len(found)):
                if len(found[index].ids) > longest:
                    raise too_long(
                        f"{'pair' if is_pair else 'text'} {index} has over {longest:,} tokens",
                        longest,
                        "split it, or set truncate_prompt_tokens to -1 to use only its start",
                    )
        return found

    def _shortened(self, text: str) -> str:
        """One that is too long stays so, but costs no more than its start."""
        check_unicode(text)
        text = text.lower() if self._encoding.lower_case else text
        return self._tokenizer.start_of(text, self._max_model_len)

    def _framed(self, pair: Sequence[str], prompt: str, cut_to: int | None) -> Tokens:
        assert self._template is not None
        turns = zip(("system", "query", "document"), (prompt or None, *pair), strict=True)
        messages = [{"role": role, "content": text} for role, text in turns if text is not None]
        text = self._template.render_as_given(messages, self._encoding.template_variables or {})
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        if cut_to and len(ids) > cut_to:
            ids[cut_to - len(self._ending) :] = self._ending
        return Tokens(ids)

    @functools.cached_property
    def _ending(self) -> list[int]:
        """What the template writes after the document. The score is read at its end."""
        first, second = (self._framed(["q", text], "", None).ids[::-1] for text in "ab")
        shared = takewhile(lambda ids: ids[0] == ids[1], zip(first, second, strict=False))
        return [token_id for token_id, _ in shared][::-1]

    def _compile_template(self) -> ChatTemplate:
        from hloserve.serving.prompt.chat_template import ChatTemplate

        if "default" not in self._model.templates:
            raise HloserveError("the reranker has no chat template; give one with --chat_template")
        return ChatTemplate(self._model.templates["default"].text, self._tokenizer)
