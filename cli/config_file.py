"""Reads a command's options and pass list from a TOML file. Flags override it."""

import argparse
import difflib
import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from stagecut import StagecutError
from stagecut.cli.text_files import read_text

_NOT_IN_A_FILE = ("help", "config")


def nearest(word: str, choices: Iterable[str]) -> str:
    by_lowercase = {choice.lower(): choice for choice in choices}
    return by_lowercase[difflib.get_close_matches(word.lower(), by_lowercase, n=1, cutoff=0.0)[0]]


def nearest_option(word: str, options: Mapping[str, argparse.Action], others: Iterable[str] = ()) -> str:
    """Other trainers spell a name out, as in learning-rate, or make a value a flag, as in bf16."""
    initials = "".join(part[:1] for part in re.split("[-_]", word.lower()))
    for name, action in options.items():
        if name == initials or word.lower() in (action.choices or ()):
            return name
    return nearest(word, [*options, *others])


def option_names(parser: argparse.ArgumentParser, positional: bool = True) -> dict[str, argparse.Action]:
    names: dict[str, argparse.Action] = {}
    for action in parser._actions:
        names |= {flag[2:]: action for flag in action.option_strings if flag.startswith("--")}
        if positional and not action.option_strings:
            names[action.dest.replace("_", "-")] = action
    return names


def parse_with_config(
    parser: argparse.ArgumentParser, argv: list[str], command: str, commands: Collection[str]
) -> argparse.Namespace:
    """Parses the flags, then fills what they leave out from the file that `--config` names."""
    finder = type(parser)(prog=parser.prog, add_help=False, allow_abbrev=False)
    finder.add_argument("--config")
    path = finder.parse_known_args(argv)[0].config
    if path is None or "--help" in argv or "-h" in argv:
        return parser.parse_args(argv)
    options = _options_for(path, command, commands)
    passes = options.pop("passes", None)
    actions = {name: each for name, each in option_names(parser).items() if name not in _NOT_IN_A_FILE}
    values = {}
    for name, value in options.items():
        if name not in actions:
            raise StagecutError(
                f"{path} has the key {name!r}, which `stagecut {command}` does not take. The nearest is "
                f"{nearest_option(name, actions, ['passes', *commands])!r}. Another command's options go in "
                f"its own table: {', '.join(f'[{other}]' for other in commands if other != command)}."
            )
        action = actions[name]
        try:
            values[action.dest] = _converted(action, name, value)
        except (TypeError, ValueError, argparse.ArgumentTypeError) as error:
            raise StagecutError(f"{path} has {name} = {value!r}, which is not valid: {error}.") from error
        action.default, action.required = None, False
        if not action.option_strings and action.nargs is None:
            action.nargs = "?"
    args = parser.parse_args(argv)
    vars(args).update({dest: value for dest, value in values.items() if getattr(args, dest) is None})
    args.passes = passes
    return args


def _options_for(path: str, command: str, commands: Collection[str]) -> dict[str, Any]:
    """The top-level keys, overridden by those in the command's own table."""
    try:
        document = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise StagecutError(f"{path} is not valid TOML: {error}.") from error
    # `plan` names both a command's table and an option, and only the table can be a dict.
    tables = {name: document.pop(name) for name in commands if isinstance(document.get(name), dict)}
    options: dict[str, Any] = {}
    for table in (document, tables.get(command, {})):
        named = {key.replace("_", "-"): value for key, value in table.items()}
        if len(named) < len(table):
            spellings = [key.replace("_", "-") for key in table]
            twice = next(key for key in table if spellings.count(key.replace("_", "-")) > 1)
            raise StagecutError(f"{path} gives {twice!r} twice, with dashes and with underscores. Keep one.")
        options |= named
    return options


def _converted(action: argparse.Action, name: str, value: Any) -> Any:
    """What the same value would become as a flag."""
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise ValueError("use true or false")
        if isinstance(action, argparse.BooleanOptionalAction):
            return value == (f"--{name}" == action.option_strings[0])
        return action.const if value else action.default
    if (
        action.nargs in ("+", "*")
        or isinstance(action.nargs, int)
        or isinstance(action, argparse._AppendAction)
    ):
        return [_single(action, each) for each in (value if isinstance(value, list) else [value])]
    return _single(action, value)


def _single(action: argparse.Action, value: Any) -> Any:
    if isinstance(value, bool | list | dict):
        raise ValueError("use one number or string")
    converted = action.type(str(value)) if callable(action.type) else str(value)
    if action.choices is not None and converted not in action.choices:
        raise ValueError(f"use one of {', '.join(map(str, action.choices))}")
    return converted
