"""The `stagecut` command: finds the subcommand, parses its options and reports its errors."""

import argparse
import importlib
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import metadata
from typing import NoReturn

from rich.console import Console

from stagecut import StagecutError
from stagecut.cli.config_file import nearest, nearest_option, option_names, parse_with_config
from stagecut.compiler import printable

#: Each command's module has `add_arguments(parser)` and `run(args) -> int`, and is imported only to run.
COMMANDS = {
    "plan": "Show how a model would be cut, or search for its layout, without downloading its weights.",
    "verify": "Run a layout on local processes and compare it with the untouched model.",
    "train": "Fine-tune a causal or sequence-to-sequence model.",
    "calibrate": "Measure the machines at hand, for planning with --cluster.",
}
REFUSED, INTERRUPTED = 2, 130
_EXTRAS = {"transformers": "transformers", "huggingface_hub": "transformers"} | dict.fromkeys(
    ("datasets", "pyarrow", "peft", "tensorboard"), "train"
)
_EXAMPLES = """examples:
  stagecut plan google-t5/t5-small --stages 4 --html plan.html
  stagecut verify google-t5/t5-small --stages 2 --shrink
  stagecut train distilbert/distilgpt2 --data notes.txt --stages 2 --steps 100 --output out

`stagecut COMMAND --help` lists a command's options."""
_PIPE_WIDTH = 10_000


def console(stderr: bool = False) -> Console:
    """Styled on a terminal, plain and unwrapped in a pipe. Strings are never read as markup."""
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = _PIPE_WIDTH
    return made


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        unknown = message.removeprefix("unrecognized arguments: ")
        if unknown.startswith("--"):
            name = unknown.split()[0].partition("=")[0][2:]
            message += f". The nearest option is --{nearest_option(name, option_names(self, False))}"
        elif message.endswith("required: MODEL"):
            message += ". Put it before the options, since one of them may take it as its value"
        raise StagecutError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        status = _run(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except StagecutError as error:
        if os.environ.get("STAGECUT_TRACEBACK"):
            raise
        return _refuse(str(error) + _users_line(error))
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRAS:
            raise
        return _refuse(f"This needs {package}. Run `pip install 'stagecut[{_EXTRAS[package]}]'`.")
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        discard_output()
        return 1


def discard_output() -> None:
    """For when the reader has gone, as `head` does. Python would complain again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _run(argv: list[str]) -> int:
    if not argv or argv[0] not in COMMANDS:
        overview = _overview()
        if argv and not argv[0].startswith("-"):
            overview.error(f"{argv[0]!r} is not a command. The nearest is {nearest(argv[0], COMMANDS)}")
        overview.parse_args(argv)
        overview.print_help()
        return REFUSED
    command = argv[0]
    module = importlib.import_module(f"stagecut.cli.{command}.command")
    parser = _Parser(prog=f"stagecut {command}", description=COMMANDS[command], allow_abbrev=False)
    module.add_arguments(parser)
    return int(module.run(parse_with_config(parser, argv[1:], command, COMMANDS)))


def _overview() -> _Parser:
    parser = _Parser(
        prog="stagecut",
        description="Train an unmodified PyTorch model in pipeline stages, with expert and ZeRO sharding.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"stagecut {metadata.version('stagecut')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def _users_line(error: BaseException) -> str:
    """Where the user's own pass, factory or loss raised, since the traceback is not shown."""
    while error.__cause__ is not None:
        error = error.__cause__
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        package, file = frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_filename
        is_library = package in (*sys.stdlib_module_names, "stagecut") or "-packages" in file
        if not is_library and os.path.isfile(file):
            return f" (at {file}, line {line})"
    return ""


def _refuse(message: str) -> int:
    errors = console(stderr=True)
    errors.print("error: ", style="bold red", end="")
    lines = filter(str.strip, message.splitlines())
    errors.print("\n".join(printable(line) for line in lines), soft_wrap=True)
    return REFUSED
