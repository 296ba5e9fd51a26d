"""Streams GloVe, word2vec and fastText files in blocks, so that any size fits in memory."""

import itertools
import re
from collections.abc import Iterator
from typing import IO

import numpy as np

from mtf_embed.data.text_files import (
    InputFiles,
    Stream,
    iterate_lines,
    strip_line_ending,
    translate_errors,
)
from mtf_embed.errors import UsageError
from mtf_embed.files import Path

Block = tuple[list[str], np.ndarray]

_BLOCK_WORDS = 4096
_MAX_WIDTH, _MAX_WORD_BYTES = 2**16, 2**12
_HEADER = re.compile(r"\s*(\d+)\s+(\d+)\s*")


def read_blocks(path: Path) -> Iterator[Block]:
    """Words with their float32 vectors. A name that ends in .bin is word2vec's binary format."""
    for index, stream in enumerate(InputFiles(path).iterate_streams()):
        if index:
            raise UsageError(f"{path} holds several files. Name the one with the vectors.")
        with translate_errors(stream.name):
            for words, vectors in (
                _read_binary_blocks if stream.extension == "bin" else _read_text_blocks
            )(stream):
                for row in np.flatnonzero(~np.isfinite(vectors).all(1)):
                    raise UsageError(f"{path}: the vector of {words[row]!r} is not finite.")
                yield words, vectors


def _read_text_blocks(stream: Stream) -> Iterator[Block]:
    # The original tool cuts long words in the middle of a character.
    path, decoded = stream.name, iterate_lines(stream, "utf-8", errors="replace")
    lines: Iterator[tuple[str, str]] = ((x, strip_line_ending(y)) for x, y in decoded if y.strip())
    if (first := next(lines, None)) is None:
        raise UsageError(f"{path} is empty.")
    if header := _HEADER.fullmatch(first[1]):
        declared_count, width = map(int, header.groups())
    else:
        declared_count, width = None, len(first[1].split()) - 1
        lines = itertools.chain([first], lines)
    count = 0
    while block := list(itertools.islice(lines, _BLOCK_WORDS)):
        count += len(block)
        yield _parse_lines(block, width)
    if declared_count not in (None, count) or not count:
        raise UsageError(f"{path} declares {declared_count} vectors, but has {count}.")


def _parse_lines(lines: list[tuple[str, str]], width: int) -> Block:
    """A word may hold spaces, so the numbers are counted from the right."""
    parts = [line.replace("\t", " ").rstrip(" ").rsplit(" ", width) for _, line in lines]
    try:
        vectors = np.array([fields[1:] for fields in parts], np.float32)
        if not width or vectors.shape[1] != width:
            raise ValueError
    except ValueError:
        if len(lines) == 1:
            raise UsageError(
                f"{lines[0][0]}: expected a word and {width or 'its'} numbers, between spaces."
            ) from None
        for line in lines:
            _parse_lines([line], width)
        raise
    return [fields[0] for fields in parts], vectors


def _read_binary_blocks(stream: Stream) -> Iterator[Block]:
    path, _, file = stream
    header = _HEADER.fullmatch(file.readline(64).decode("latin-1"))
    if not header or not int(header[1]) or not 0 < int(header[2]) <= _MAX_WIDTH:
        raise UsageError(f"{path} is not a word2vec binary file. For fastText, use its .vec.")
    count, width = map(int, header.groups())
    for start in range(0, count, _BLOCK_WORDS):
        size = min(_BLOCK_WORDS, count - start)
        words, raw = zip(
            *((_read_word(file), file.read(4 * width)) for _ in range(size)), strict=True
        )
        if len(raw[-1]) < 4 * width:
            raise UsageError(f"{path} ends before the {count} vectors that it declares.")
        yield list(words), np.frombuffer(b"".join(raw), "<f4").reshape(size, width)
    if file.read(16).strip():
        raise UsageError(f"{path} is not a word2vec binary file of {count} vectors.")


def _read_word(file: IO[bytes]) -> str:
    word = bytearray()
    while (byte := file.read(1)) not in (b" ", b"") and len(word) < _MAX_WORD_BYTES:
        word += byte
    return word.lstrip(b"\n").decode(errors="replace")
