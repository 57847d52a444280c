"""The commands, their flags and their help."""

import difflib
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from absl import flags

from hloserve.cli import flags as defined
from hloserve.cli.arguments import normalize
from hloserve.cli.flags import (
    ADAPTERS,
    ENGINE,
    IMAGES,
    SAMPLING,
    SAMPLING_DEFAULTS,
    SESSION,
    TRANSFER,
    Flag,
    Group,
)
from hloserve.common.errors import HloserveError

_HELP_WIDTH, _HELP_COLUMN = 100, 34


@dataclass(frozen=True)
class Command:
    usage: str
    summary: str
    own_flags: tuple[Flag, ...]
    shared: tuple[Group, ...] = ()
    operand: Flag = defined.MODEL  # the flag that a bare argument sets

    def groups(self) -> tuple[Group, ...]:
        return (Group("Flags", self.own_flags), *self.shared)


COMMANDS = {
    "serve": Command(
        "--model=M [--host=127.0.0.1 --port=8000]",
        "Serve the OpenAI and Anthropic APIs.",
        defined.SERVE,
        (SAMPLING_DEFAULTS, SESSION, IMAGES, ADAPTERS, ENGINE, TRANSFER),
    ),
    "generate": Command(
        "--model=M (--prompt=TEXT | --input=FILE.jsonl | < PROMPT)",
        "Answer one prompt, or a file of requests.",
        defined.GENERATE,
        (SAMPLING, SESSION, IMAGES, ADAPTERS, ENGINE),
    ),
    "chat": Command(
        "--model=M", "Talk to a model in the terminal.", defined.CHAT, (SAMPLING, SESSION, ENGINE)
    ),
    "export": Command(
        "--model=M --output=DIR [--quantization=int8|int4]",
        "Turn a checkpoint into a bundle.",
        defined.EXPORT,
    ),
    "inspect": Command(
        "BUNDLE_OR_PROGRAM [--json] [--platform=cpu|cuda|tpu] [--dump=DIR]",
        "Show a program's parameters, its derived config, and what each pass changes.",
        defined.INSPECT,
        (SESSION,),
        Flag("program", flags.DEFINE_string, "BUNDLE_OR_PROGRAM", ""),
    ),
    "bench": Command(
        "--model=M --prompt_tokens=N --max_tokens=N --concurrency=N [--json]",
        "Measure prefill and decode speed.",
        defined.BENCH,
        (SAMPLING, SESSION, ENGINE),
    ),
    "cache": Command(
        "list|clear [M]",
        "List or clear what is cached for each model, or for one.",
        (defined.MODEL,),
        operand=Flag("action", flags.DEFINE_string, "list|clear", ""),
    ),
}


def parse_flags(name: str, arguments: Sequence[str]) -> flags.FlagValues:
    """Each command has its own flags, so one that would do nothing is refused."""
    command, values = COMMANDS[name], flags.FlagValues()
    known = {flag.name: flag for group in command.groups() for flag in group.flags}
    known[command.operand.name] = command.operand
    for flag in known.values():
        flag.define(flag.name, flag.default, flag.help, flag_values=values)
    takes_value = {flag.name for flag in known.values() if flag.placeholder}
    try:
        _, *operands = values([name, *normalize(arguments, takes_value)])
    except flags.UnrecognizedFlagError as error:
        close = difflib.get_close_matches(error.flagname, known, n=1, cutoff=0.75)
        way_out = f"did you mean --{close[0]}?" if close else f"see `hloserve {name} --help`"
        raise HloserveError(f"{name} has no flag --{error.flagname}; {way_out}") from None
    except flags.Error as error:
        raise HloserveError(str(error)) from None
    operand = values[command.operand.name]
    if operands and operand.value is None:
        operand.value = operands.pop(0)
    if operands and "model" in known and values.model is None:
        values["model"].value = operands.pop(0)
    if operands:
        raise HloserveError(f"unexpected argument {operands[0]!r}; quote a value that has spaces")
    if not operand.value:
        needed = "--model" if operand.name == "model" else command.operand.placeholder
        raise HloserveError(f"{name} needs {needed}, as in `hloserve {name} {command.usage}`")
    return values


def overview() -> str:
    rows = [f"  {name:<10}{command.summary}" for name, command in COMMANDS.items()]
    return "\n".join(
        [
            "hloserve serves a language model from its compiled program.\n",
            "Usage: hloserve COMMAND [--model=M] [FLAGS]\n\nCommands:",
            *rows,
            "\nM is a Hugging Face id, a checkpoint folder, a GGUF file or a bundle.",
            "`hloserve COMMAND --help` lists a command's flags. Hyphens and underscores both work,",
            "and --flagfile=FILE reads flags from a file, one a line.",
        ]
    )


def command_help(name: str) -> str:
    command = COMMANDS[name]
    lines = [f"Usage: hloserve {name} {command.usage}", "", command.summary]
    for group in command.groups():
        lines += ["", f"{group.title}:", *map(_flag_help, group.flags)]
    return "\n".join(lines)


def _flag_help(flag: Flag) -> str:
    default = "" if flag.default is None else f" Default: {flag.default}."
    if flag.default is True:
        default = f" On unless --no{flag.name} is given."
    spelling = f"  --{flag.name}={flag.placeholder}".removesuffix("=")
    return textwrap.fill(
        flag.help + default,
        _HELP_WIDTH,
        initial_indent=spelling.ljust(_HELP_COLUMN - 1) + " ",
        subsequent_indent=" " * _HELP_COLUMN,
        break_on_hyphens=False,
    )
