"""The launcher. A command's module is imported only when it runs, so `--help` answers at once."""

import importlib
import os
import signal
import sys

from absl import app, flags

import hloserve
from hloserve.cli.arguments import expand_flagfiles
from hloserve.cli.commands import COMMANDS, command_help, overview, parse_flags
from hloserve.cli.flags import SESSION
from hloserve.cli.logs import log_for_a_person
from hloserve.common.errors import HloserveError
from hloserve.common.paths import user_path
from hloserve.hlo_tools.options import SessionOptions

_HELP = {"help", "-h", "-help", "--help", "--helpshort", "--helpfull"}


def run() -> None:
    app.run(main, flags_parser=_skip_global_flags)


def main(argv: list[str]) -> int:
    if folder := os.environ.get("BUILD_WORKING_DIRECTORY"):  # `bazel run` starts in its runfiles
        os.chdir(folder)
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # whatever the locale
    log_for_a_person()
    try:
        return launch(argv[1:])
    except HloserveError as error:
        print(f"hloserve: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def launch(arguments: list[str]) -> int:
    """Runs one command, and returns its exit status."""
    arguments = list(expand_flagfiles(arguments))
    name = next((word for word in arguments if word in COMMANDS), None)
    if not arguments or arguments[0] == "help" or (_HELP - {"help"}).intersection(arguments):
        print(command_help(name) if name else overview())
        return 0
    if arguments == ["--version"]:
        print(f"hloserve {hloserve.__version__}")
        return 0
    if name is None:
        raise HloserveError(f"{arguments[0]!r} is not a command; choose from {', '.join(COMMANDS)}")
    arguments.remove(name)
    values = parse_flags(name, arguments)
    module = importlib.import_module(f"hloserve.cli.{name}_command")
    if name == "inspect":
        dump = user_path(values.dump) if values.dump else None
        options = SessionOptions(**SESSION.given(values))
        return module.run(user_path(values.program), options, bool(values.json), dump) or 0
    return module.run(values) or 0


def _skip_global_flags(argv: list[str]) -> list[str]:
    """The global flags are those of absl and JAX, and keep their defaults."""
    flags.FLAGS(argv[:1])
    return argv


if __name__ == "__main__":
    run()
