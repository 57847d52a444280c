"""What a model's generation_config.json asks for. Each field is applied, harmless or refused."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from hloserve.common.errors import HloserveError
from hloserve.runtime.requests.sampling_params import NEUTRAL, SamplingParams

# Each has the value that does nothing. What only steers a beam search falls with `num_beams`.
_REFUSED: dict[str, Any] = {
    "begin_suppress_tokens": [],
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_bos_token_to_be_generated": False,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}


@dataclass(frozen=True)
class GenerationConfig:
    sampling_defaults: Mapping[str, Any]
    eos_ids: tuple[int, ...]
    max_new_tokens: int | None
    min_new_tokens: int | None
    max_length: int | None  # these two count the prompt, and yield to the two above
    min_length: int | None
    stops: tuple[str, ...]
    bad_word_ids: tuple[tuple[int, ...], ...]
    logit_bias: Mapping[int, float]

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        for name, harmless in _REFUSED.items():
            if settings.get(name, harmless) != harmless:
                raise _refusal(name, settings[name])
        eos = settings.get("eos_token_id", [])
        eos_ids = _ids("eos_token_id", eos if isinstance(eos, list) else [eos])
        words = [_ids("bad_words_ids", word) for word in _list(settings, "bad_words_ids")]
        words = [word for word in words if len(word) > 1 or (word and word[0] not in eos_ids)]
        words += [(i,) for i in _ids("suppress_tokens", _list(settings, "suppress_tokens"))]
        biases = dict(map(_bias, _list(settings, "sequence_bias")))
        words += [(token_id,) for token_id, bias in biases.items() if bias == -math.inf]
        try:
            stops = SamplingParams(stop=settings.get("stop_strings", ())).stop
        except HloserveError as error:
            raise HloserveError(f"stop_strings: {error}") from None
        return cls(
            sampling_defaults=_sampling_defaults(settings),
            eos_ids=eos_ids,
            max_new_tokens=_count(settings, "max_new_tokens", 1),
            min_new_tokens=_count(settings, "min_new_tokens", 0),
            max_length=_count(settings, "max_length", 1),
            min_length=_count(settings, "min_length", 0),
            stops=tuple(stops),
            bad_word_ids=tuple(words),
            logit_bias={token_id: bias for token_id, bias in biases.items() if bias != -math.inf},
        )

    def min_tokens(self, prompt_length: int) -> int:
        if self.min_new_tokens is not None:
            return self.min_new_tokens
        return max(0, (self.min_length or 0) - prompt_length)


def _refusal(name: str, value: Any) -> HloserveError:
    return HloserveError(
        f"{name} is {value!r:.80}, which hloserve cannot apply; remove it from the checkpoint's "
        "file, or from a downloaded copy's"
    )


def _sampling_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {name: settings[name] for name in NEUTRAL if name in settings}
    if not isinstance(do_sample := settings.get("do_sample", True), bool):
        raise HloserveError(f"do_sample is {do_sample!r:.40}; it must be true or false")
    if not do_sample:
        defaults["temperature"] = 0.0
    SamplingParams(**defaults)  # a bad value must stop the start, not fail every request
    return defaults


def _count(settings: Mapping[str, Any], name: str, least: int) -> int | None:
    count = settings.get(name)
    if count is not None and (type(count) is not int or count < least):
        raise HloserveError(f"{name} is {count!r:.40}; it must be a whole number, at least {least}")
    return count


def _list(settings: Mapping[str, Any], name: str) -> list[Any]:
    if not isinstance(items := settings.get(name, []), list):
        raise HloserveError(f"{name} is {items!r:.80}; it must be a list")
    return items


def _ids(name: str, ids: Any) -> tuple[int, ...]:
    if not (isinstance(ids, list) and all(type(i) is int and i >= 0 for i in ids)):
        raise HloserveError(f"{name} has {ids!r:.80}; it must be a list of token ids")
    return tuple(ids)


def _bias(entry: Any) -> tuple[int, float]:
    """Only a single token can have a bias, as in `logit_bias`."""
    match entry:
        case [[_] as ids, int(bias) | float(bias)] if abs(bias) <= 100 or bias == -math.inf:
            return _ids("sequence_bias", ids)[0], bias
    raise _refusal("an entry of sequence_bias", entry)
