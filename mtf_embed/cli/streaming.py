"""Reads and prints in chunks, so that results appear early and memory stays bounded."""

import itertools
import json
import queue
import threading
from collections.abc import Iterator
from typing import Any

from mtf_embed.data import readers
from mtf_embed.data.example import Example
from mtf_embed.inference.text_model import ScoredText

MAX_CHUNK_EXAMPLES, MAX_CHUNK_CHARACTERS = 2048, 2**20
_FIRST_CHUNK_EXAMPLES, _BUFFERED_EXAMPLES = 128, 16
BLOCK_TOKENS = 4096
_IDLE_SECONDS = 0.05


def iterate_chunks(
    paths: list[str], options: dict[str, Any], names: list[str], is_input_column: bool = False
) -> Iterator[list[Example]]:
    """Chunks grow to a limit. One also ends where a pipe is idle, and before an error."""
    inputs = readers.open_inputs(paths, **options, is_single_pass=True)
    examples = readers.read_examples(inputs, names, True, is_input_column)
    chunk, size, limit = [], 0, _FIRST_CHUNK_EXAMPLES
    items = _catch_error(examples)
    for item in _read_ahead(items) if inputs.has_pipe else items:
        if isinstance(item, Example):
            chunk.append(item)
            size += sum(map(len, item.fields))
        if chunk and (
            not isinstance(item, Example) or len(chunk) >= limit or size >= MAX_CHUNK_CHARACTERS
        ):
            yield chunk
            chunk, size, limit = [], 0, min(4 * limit, MAX_CHUNK_EXAMPLES)
        if isinstance(item, Exception):
            raise item
    if chunk:
        yield chunk


def _catch_error(examples: Iterator[Example]) -> Iterator[Example | Exception]:
    try:
        yield from examples
    except Exception as error:
        yield error


def _read_ahead(items: Iterator[Any]) -> Iterator[Any]:
    """Yields `items` from a thread, and None each time that none arrives for `_IDLE_SECONDS`."""
    buffer, end = queue.Queue[Any](_BUFFERED_EXAMPLES), object()

    def read() -> None:
        for item in itertools.chain(items, [end]):
            buffer.put(item)

    threading.Thread(target=read, daemon=True).start()
    while True:
        try:
            if (item := buffer.get(timeout=_IDLE_SECONDS)) is end:
                return
        except queue.Empty:
            item = None
        yield item


def format_score(scored: ScoredText) -> str | Iterator[str]:
    """A line of JSON. That of a long text comes in parts, so that it is never in memory."""
    if len(scored.log_probs) <= BLOCK_TOKENS:
        return json.dumps(scored.to_score())
    return _format_in_parts(scored)


def _format_in_parts(scored: ScoredText) -> Iterator[str]:
    columns: dict[str, Iterator[Any]] = {
        "token_log_probs": map(float, scored.log_probs),
        "token_offsets": scored.iterate_spans(),
        "token_strings": (scored.text[start:stop] for start, stop in scored.iterate_spans()),
    }
    yield json.dumps(scored.summary).removesuffix("}")
    for name, values in columns.items():
        separator = f', "{name}": ['
        while block := list(itertools.islice(values, BLOCK_TOKENS)):
            yield separator + json.dumps(block)[1:-1]
            separator = ", "
        yield "]"
    yield "}"
