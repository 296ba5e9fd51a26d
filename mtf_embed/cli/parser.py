"""Parses a command line, with a subcommand for each of `COMMANDS`."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from absl import flags
from absl.flags import argparse_flags

import mtf_embed
from mtf_embed.cli.commands import COMMANDS, FLAGS, Command
from mtf_embed.errors import UsageError, make_unknown_name_error


class _Parser(argparse_flags.ArgumentParser):
    def __init__(
        self, inherited_absl_flags: flags.FlagValues | None = None, **options: Any
    ) -> None:
        super().__init__(inherited_absl_flags=inherited_absl_flags, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def _define_flags(command: Command) -> flags.FlagValues:
    values = flags.FlagValues()
    for name in command.flags.split():
        define, description = FLAGS[name]
        description += " Required." * (name in command.required.split())
        define(name, None, description, flag_values=values, module_name=sys.argv[0])
    return values


def parse_arguments(arguments: Sequence[str]) -> tuple[Command, dict[str, Any]]:
    """The command, and the flags that are given. --help and --version print and exit."""
    parser = _Parser(prog="mtf-embed", description=mtf_embed.__doc__)
    parser.add_argument("--version", action="version", version=mtf_embed.__version__)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    flag_values = {name: _define_flags(command) for name, command in COMMANDS.items()}
    for name, values in flag_values.items():
        summary = COMMANDS[name].summary
        subparsers.add_parser(name, help=summary, description=summary, inherited_absl_flags=values)
    subparsers.add_parser(
        "estimator", help="Run t5_mesh_transformer, with its flags, on TensorFlow 2.15."
    )
    if not arguments[0].startswith("-") and arguments[0] not in subparsers.choices:
        raise make_unknown_name_error("command", arguments[0], subparsers.choices)
    try:
        parsed, unknown = parser.parse_known_args(_rewrite_for_argparse(arguments))
    except (flags.Error, ValueError) as error:
        raise UsageError(str(error)) from error
    command, values = COMMANDS[parsed.command], flag_values[parsed.command]
    for argument in unknown:
        if argument.startswith("-"):
            raise make_unknown_name_error(
                "flag", argument.partition("=")[0], (f"--{x}" for x in values)
            )
        raise UsageError(f"Unexpected argument {argument!r}. Quote values that have spaces.")
    options = {name: x for name, x in values.flag_values_dict().items() if x is not None}
    for name, value in options.items():
        if (count := values[name].present) > 1 and not isinstance(value, list):
            raise UsageError(f"--{name} is given {count} times, but takes one value.")
    for name in command.required.split():
        if not options.get(name):
            raise UsageError(f"{parsed.command} needs --{name}.")
    return command, options


def _rewrite_for_argparse(arguments: Sequence[str]) -> list[str]:
    """Rewrites what only absl's own parser takes: `--prompt -x`, and `--per_token=false`."""
    rewritten, remaining = [], iter(arguments)
    for argument in remaining:
        name, has_value, value = argument.removeprefix("--").partition("=")
        define = FLAGS[name][0] if argument.startswith("--") and name in FLAGS else None
        if define is flags.DEFINE_boolean and has_value:
            argument = f"--{name}" if flags.BooleanParser().parse(value) else f"--no{name}"
        elif define and define is not flags.DEFINE_boolean and not has_value:
            argument = "=".join([argument, *itertools.islice(remaining, 1)])
        rewritten.append(argument)
    return rewritten
