"""Finds input files, decompresses them by extension, and decodes their lines."""

import contextlib
import io
import itertools
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import fsspec.compression
import fsspec.utils

from mtf_embed import files
from mtf_embed.errors import UsageError, get_first_line
from mtf_embed.files import Path

Paths = Path | Sequence[Path]

# Some corpora are a single line of 100 million characters.
MAX_LINE_CHARACTERS = 2**27
NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Stream(NamedTuple):
    name: str  # For error messages.
    extension: str  # In lower case, without the dot or that of the compression.
    file: IO[bytes]


class InputFiles:
    """Files, patterns, directories and "-" for standard input. They can be read many times.

    `input_format` is an extension, such as "csv" or "jsonl.gz", that replaces each file's own.
    With `is_single_pass`, a pipe is read as it is written, and only once.
    """

    def __init__(
        self,
        paths: Paths,
        encoding: str = "utf-8",
        input_format: str | None = None,
        is_single_pass: bool = False,
    ) -> None:
        patterns = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        if not patterns or not all(map(os.fspath, patterns)):
            raise UsageError(f"An input file's path is empty: {paths!r}.")
        self.name, self.encoding = ", ".join(map(str, patterns)), encoding
        self._input_format, self._is_single_pass = input_format, is_single_pass
        self.paths = [
            x for item in patterns for x in (["-"] if item == "-" else files.expand_glob(item))
        ]
        self._copies: dict[str, IO[bytes]] = {}

    @property
    def has_pipe(self) -> bool:
        return any(map(_is_pipe, self.paths))

    def _open(self, path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        if not _is_pipe(path):
            return files.open_binary(path)
        must_seek = {"zip", "parquet"} & {*(self._input_format or path).lower().split(".")}
        if self._is_single_pass and not must_seek:
            return _open_pipe(path)
        if path not in self._copies:
            self._copies[path] = tempfile.TemporaryFile()  # noqa: SIM115
            with _open_pipe(path) as pipe:
                shutil.copyfileobj(pipe, self._copies[path])
        self._copies[path].seek(0)
        return open(self._copies[path].fileno(), "rb", closefd=False)

    def iterate_streams(self) -> Iterator[Stream]:
        """Each is open until the next is asked for. Read it inside `translate_errors`."""
        for path in self.paths:
            name = "standard input" if path == "-" else path
            with translate_errors(name), self._open(path) as file:
                yield from _decompress(
                    name, f".{self._input_format}" if self._input_format else path, file
                )


def _is_pipe(path: str) -> bool:
    return path == "-" or not (files.is_url(path) or os.path.isfile(path))


def _open_pipe(path: str) -> IO[bytes]:
    return open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-")


def _decompress(name: str, file_name: str, file: IO[bytes]) -> Iterator[Stream]:
    stem, dot, extension = os.path.basename(file_name).lower().rpartition(".")
    if dot and extension == "zip":
        with zipfile.ZipFile(file) as archive:
            for member in sorted(archive.namelist()):
                if not member.endswith("/") and not files.is_hidden(member):
                    with archive.open(member) as content:
                        yield from _decompress(f"{name}/{member}", member, content)
    elif dot and (compression := fsspec.utils.infer_compression(f"file.{extension}")):
        with fsspec.compression.compr[compression](file, mode="rb") as content:
            yield from _decompress(name, stem, content)
    else:
        yield Stream(name, extension if dot else "", file)


@contextlib.contextmanager
def translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # Each codec and file system has error classes of its own.
        reason = getattr(error, "strerror", None) or get_first_line(error)
        raise UsageError(f"Can't read {name}: {reason}.") from error


def iterate_lines(
    stream: Stream, encoding: str, errors: str = "surrogateescape"
) -> Iterator[tuple[str, str]]:
    """Each line's location and text, with its line ending but without a byte-order mark.

    As for `wc -l`, a carriage return alone ends a line only in a file that has no line feed.
    """
    with translate_errors(stream.name):
        file = io.TextIOWrapper(stream.file, encoding, errors, newline="\n")  # type: ignore[type-var]
        lines: Iterator[str] = iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), "")
        if (first := next(lines, "")).endswith("\n") or len(first) > MAX_LINE_CHARACTERS:
            lines = itertools.chain([first], lines)
        else:
            lines = io.StringIO(first, newline="\r")
        for number, line in enumerate(lines, start=1):
            location = f"{stream.name}, line {number}"
            if len(line) > MAX_LINE_CHARACTERS:
                raise UsageError(f"{location}: over {MAX_LINE_CHARACTERS:,} characters long.")
            if NOT_TEXT.search(line):
                raise UsageError(
                    f"{location}: not {encoding} text. Set encoding to the file's, "
                    "such as cp1252 or utf-16."
                )
            yield location, line.removeprefix("\ufeff") if number == 1 else line


def strip_line_ending(line: str) -> str:
    """Files that were concatenated have a byte-order mark at the start of later lines too."""
    return line.removeprefix("\ufeff").rstrip("\r\n")
