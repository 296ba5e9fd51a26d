"""Teaches gin the shipped files' names, bucket paths, and lists such as `["att", "drd"] * 6`."""

import io
import os
import pathlib
from typing import Any

import gin
from gin.config_parser import ConfigParser

from mtf_embed import files
from mtf_embed.config.layer_references import register_selectors_if_named

_PACKAGE = pathlib.Path(__file__).parent.parent
# An installed package holds the shipped files; a checkout has them beside it.
_SHIPPED = _PACKAGE / "gin_files" if (_PACKAGE / "gin_files").is_dir() else _PACKAGE.parent / "gin"
_MAX_REPEATS = 10_000


def list_shipped_files() -> list[str]:
    return [path.relative_to(_SHIPPED).as_posix() for path in _SHIPPED.glob("*/*.gin")]


def _find_file(name: str) -> str | None:
    if os.path.isfile(name) or (files.is_url(name) and files.exists(name)):
        return name
    matches = (path for path in list_shipped_files() if name in (path, path.partition("/")[2]))
    return next((str(_SHIPPED / path) for path in matches), None)


def _open_file(name: str) -> io.StringIO:
    file = io.StringIO(files.read_bytes(str(_find_file(name))).decode("utf-8-sig"), newline=None)
    file.name = name
    register_selectors_if_named(file.getvalue())
    return file


def _parse_repeated_value(parser: Any) -> Any:
    value = _parse_value(parser)
    if isinstance(value, list) and parser._current_token.string == "*":
        parser._advance()
        count = _parse_value(parser)
        if type(count) is not int or not 0 <= count * len(value) <= _MAX_REPEATS:
            parser._raise_syntax_error(f"Expected a count that gives at most {_MAX_REPEATS} items.")
        value *= count
    return value


_parse_value, ConfigParser.parse_value = ConfigParser.parse_value, _parse_repeated_value
# Ahead of gin's reader of Python packages, which logs an error for each name that it lacks.
gin.config._FILE_READERS.insert(0, (_open_file, _find_file))
