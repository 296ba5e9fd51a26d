"""The character offsets of tokens, in a text as it was given and not as it is normalized."""

import itertools
import operator
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

import regex

Span = tuple[int, int]
CHUNK = re.compile(r"\S+")


def locate_in_unnormalized(text: str, locate: Callable[[str], Iterable[Span]]) -> Iterable[Span]:
    """Maps the spans that `locate` finds in the NFC form of `text` back to `text`."""
    if unicodedata.is_normalized("NFC", text):
        return locate(text)
    indices: list[int] = []
    for grapheme in regex.finditer(r"\X", text):
        start, stop = grapheme.span()
        indices += [
            min(start + i, stop) for i in range(len(unicodedata.normalize("NFC", grapheme[0])))
        ]
    spans = locate(unicodedata.normalize("NFC", text))
    return (
        (
            indices[a] if a < len(indices) else len(text),
            indices[b] if b < len(indices) else len(text),
        )
        for a, b in spans
    )


def count_common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    mismatches = itertools.compress(itertools.count(), map(operator.ne, a, b))
    return next(mismatches, min(len(a), len(b)))


def strip_span(text: str, span: Span) -> Span:
    """Without the spaces that a subword tokenizer attaches to a word."""
    start, stop = span
    return stop - len(text[start:stop].lstrip()), stop
