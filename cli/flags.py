"""Every flag. A group's names are those of the fields or parameters that it sets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from absl import flags
from absl.flags import FlagValues

from hloserve.hlo_tools.options import CHOICES
from hloserve.runtime.requests.sampling_params import NEUTRAL

API_KEY_VARIABLE = "HLOSERVE_API_KEY"


@dataclass(frozen=True)
class Flag:
    name: str
    define: Callable[..., object]
    placeholder: str  # stands for the value in --help; empty for a switch
    help: str
    default: Any = None


@dataclass(frozen=True)
class Group:
    title: str
    flags: tuple[Flag, ...]

    def given(self, values: FlagValues) -> dict[str, Any]:
        """Those of the group's flags that the command has, and that have a value."""
        pairs = ((flag.name, values[flag.name].value) for flag in self.flags if flag.name in values)
        return {name: tuple(v) if isinstance(v, list) else v for name, v in pairs if v is not None}


def _text(name: str, placeholder: str, about: str, default: str | None = None) -> Flag:
    return Flag(name, flags.DEFINE_string, placeholder, about, default)


def _list(name: str, placeholder: str, about: str) -> Flag:
    return Flag(name, flags.DEFINE_list, f"{placeholder},…", about)


def _integer(name: str, about: str, default: int | None = None, **bounds: int) -> Flag:
    return Flag(name, partial(flags.DEFINE_integer, **bounds), "N", about, default)


def _number(name: str, about: str) -> Flag:
    return Flag(name, flags.DEFINE_float, "X", about)


def _switch(name: str, about: str, default: bool | None = None) -> Flag:
    return Flag(name, flags.DEFINE_boolean, "", about, default)


def _one_of(name: str, choices: tuple[str, ...], about: str, default: str) -> Flag:
    define = partial(_define_enum, choices=choices)
    return Flag(name, define, "|".join(choices), about, default)


def _define_enum(
    name: str, default: str, about: str, choices: tuple[str, ...], **more: Any
) -> None:
    flags.DEFINE_enum(name, default, choices, about, case_sensitive=False, **more)


def _choice(name: str, about: str) -> Flag:
    return _text(name, "|".join(choice for choice in CHOICES[name] if choice), about)


MODEL = _text("model", "M", "A Hugging Face id, a checkpoint folder, a GGUF file or a bundle.")
REVISION = _text("revision", "REV", "A hub id's commit, or a branch or tag to fetch as it is now.")
JSON = _switch("json", "Print JSON.")
CHAT_TEMPLATE = _text("chat_template", "FILE", "A Jinja template in place of the model's own.")
SYSTEM = _text("system", "TEXT", "A system message.")
CALIBRATION = _text(
    "calibration",
    "self|none|FILE",
    "Fit int4 to text that the model writes, to none, or to a text file. Default: self.",
)
BLOCK_SIZE = _integer("block_size", "Tokens in a KV block. It is fixed at export.")

SESSION = Group(
    "Model and memory",
    (
        _integer("max_tokens", "The most tokens in a reply, for requests that give no limit."),
        _integer("max_model_len", "The longest prompt plus reply. Default: the most that fits."),
        _integer("max_num_seqs", "The most sequences in a step."),
        _integer("max_num_batched_tokens", "The most tokens in a step."),
        _integer(
            "kv_cache_memory_bytes", "The KV pool's size. Default: from the available memory."
        ),
        _integer("num_blocks", "Or its size in blocks."),
        BLOCK_SIZE,
        _integer("slice_byte_size", "Bytes of one block in one layer, for flat KV buffers."),
        _choice("role", "This worker's part when prefill and decode are split."),
        _integer("full_batch_size", "Requests that a prefill worker runs at once."),
        _integer("kv_cache_batch_size", "Full-length sequences that the KV pool holds."),
        _choice("platform", "Where the model runs. Default: the best that JAX finds."),
        _integer("tensor_parallel_size", "Devices that share the model."),
        _choice("quantization", "Quantise the weights as they load."),
        CALIBRATION,
        _integer("threads", "CPU threads for the kernels. Default: the usable cores."),
        _list("disable_passes", "NAME", "Passes to skip; `inspect` lists them."),
    ),
)
ENGINE = Group(
    "Caching and speculation",
    (
        _switch("enable_prefix_caching", "Reuse the KV of earlier prompts.", True),
        _text("kv_cache_dir", "DIR", "Keep KV blocks in this folder across restarts."),
        _number("kv_cache_dir_gib", "The size cap of that folder."),
        _number("kv_host_gib", "Host memory for blocks that an accelerator evicts."),
        _text(
            "speculative",
            "auto|off|self|ngram|mtp",
            "Draft tokens with a 4-bit copy of the model, from the prompt, with its multi-token "
            "head, or with whichever pays. No output changes. Default: auto, but off in bench.",
        ),
        _text("draft_model", "M", "Draft tokens with a smaller model of the same tokenizer."),
        _integer("num_speculative_tokens", "The longest draft."),
    ),
)
IMAGES = Group(
    "Images",
    (
        _integer("max_image_tokens", "Shrink each image to at most this many tokens."),
        _list(
            "allowed_media_domains", "HOST", "Fetch images' URLs from these hosts, and no others."
        ),
    ),
)
ADAPTERS = Group(
    "Adapters",
    (
        _list(
            "lora_modules", "NAME=PATH", "PEFT folders or hub ids, which requests choose as model."
        ),
    ),
)
TRANSFER = Group(
    "Prefill worker (set HLOSERVE_KV_SECRET on every worker)",
    (
        _text("kv_address", "HOST:PORT", "Where decode workers pull blocks from this one."),
        _number("kv_lease_s", "How long a prompt's blocks wait to be pulled."),
    ),
)
SAMPLING = Group(
    "Sampling (the defaults are in the model's generation_config.json)",
    (
        _number("temperature", "0 is greedy."),
        _integer("top_k", "Sample from this many of the likeliest tokens."),
        _number("top_p", "Sample from the likeliest tokens with this much probability."),
        _number("min_p", "Drop tokens below this share of the likeliest one's probability."),
        _integer("seed", "Makes sampling repeatable."),
        _number("repetition_penalty", "Above 1, discourages tokens of the prompt and the reply."),
        _number("presence_penalty", "Above 0, discourages tokens of the reply."),
        _number("frequency_penalty", "Likewise, by how often they came."),
        _switch("ignore_eos", "Go on past the end-of-sequence token."),
        Flag("stop", flags.DEFINE_multi_string, "TEXT", "End at this text. It may be repeated."),
    ),
)
SAMPLING_DEFAULTS = Group(
    "Sampling, for requests that do not say (in place of the model's generation_config.json)",
    tuple(flag for flag in SAMPLING.flags if flag.name in NEUTRAL),
)

SERVE = (
    MODEL,
    REVISION,
    _text("host", "HOST", "The address to listen on.", "127.0.0.1"),
    _integer("port", "The port; 0 picks a free one.", 8000, lower_bound=0, upper_bound=65535),
    _list("served_model_name", "NAME", "The model's names in the API. Default: --model."),
    _text("api_key", "KEY", f"The key that clients must send. Default: ${API_KEY_VARIABLE}."),
    _list("allowed_origins", "ORIGIN", "Web origins that may call the API from a browser."),
    _integer(
        "max_num_queued_reqs", "Choices running or waiting before a 429.", 1024, lower_bound=1
    ),
    _integer("shutdown_timeout", "Seconds for requests to end after SIGTERM.", 30, lower_bound=1),
    CHAT_TEMPLATE,
    _text("default_chat_template_kwargs", "JSON", "Template variables, for requests without them."),
    _one_of(
        "log_level", ("debug", "info", "warning", "error"), "The least that is logged.", "info"
    ),
    _one_of("log_format", ("text", "json"), "The form of each line of the log.", "text"),
)
GENERATE = (
    MODEL,
    REVISION,
    _text("prompt", "TEXT", "The prompt. Default: what is piped in."),
    Flag("image", flags.DEFINE_multi_string, "FILE", "An image before it. It may be repeated."),
    _text("input", "FILE", "JSON Lines with one request a line, in place of --prompt."),
    _text("output", "FILE", "Where the results of --input go. Default: standard output."),
    _switch("overwrite", "Empty --output first. Without it, the same job is resumed."),
    _switch("raw", "Continue the prompt as it is, without the chat template."),
    SYSTEM,
    CHAT_TEMPLATE,
)
CHAT = (MODEL, REVISION, SYSTEM, CHAT_TEMPLATE)
EXPORT = (
    MODEL,
    REVISION,
    _text("output", "DIR", "The folder to write the bundle to."),
    BLOCK_SIZE,
    _choice("quantization", "Store the weights quantised."),
    CALIBRATION,
)
INSPECT = (JSON, _text("dump", "DIR", "Write the program after each pass to this folder."))
BENCH = (
    MODEL,
    REVISION,
    _integer("prompt_tokens", "Random tokens in each prompt. Default: 512.", lower_bound=1),
    _text("input", "FILE", "Real prompts in place of random ones, as for `generate --input`."),
    _integer("concurrency", "Requests that are sent at once.", 1, lower_bound=1, upper_bound=4096),
    _switch("profile", "Also show the time by kernel, from a second run."),
    JSON,
)
