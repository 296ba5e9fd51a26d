"""Checks a caller's texts, and encodes them with their contexts and offsets."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from mtf_embed.config.schema import Config
from mtf_embed.data import corpus
from mtf_embed.data.converters import get_converter
from mtf_embed.data.example import Example, split_pair
from mtf_embed.data.offsets import Span
from mtf_embed.data.rows import FeatureArrays, Ids
from mtf_embed.data.text_files import NOT_TEXT
from mtf_embed.data.vocabulary import TextVocabulary
from mtf_embed.errors import UsageError
from mtf_embed.special_tokens import END_ID


def _require_text(location: str, value: Any) -> None:
    if not isinstance(value, str) or NOT_TEXT.search(value):
        raise UsageError(f"{location} is not text: {value!r:.80}.")


def parse_examples(texts: Iterable[Any], field_count: int) -> list[Example]:
    """With two fields, a text is `input<TAB>target` or a tuple."""
    if isinstance(texts, str):
        raise UsageError("Pass a list of texts, not one string.")
    examples = []
    for number, text in enumerate(texts, start=1):
        location, is_pair = f"Text {number}", field_count == 2
        if isinstance(text, str):
            text = split_pair(location, text) if is_pair else Example(location, (text,))
        elif not isinstance(text, Example):
            if not (is_pair and isinstance(text, tuple | list) and len(text) == 2):
                raise UsageError(
                    f"{location} must be a string{' or a pair' * is_pair}, not {text!r}."
                )
            text = Example(location, tuple(text))
        for field in text.fields:
            _require_text(text.location, field)
        examples.append(text)
    return examples


def broadcast_texts(name: str, value: str | Iterable[Any], examples: list[Example]) -> list[str]:
    """One text for each of `examples`, from one for all or from a list. None is no text."""
    texts = [value] * len(examples) if isinstance(value, str) else list(value)
    if len(texts) != len(examples):
        raise UsageError(f"{name} has {len(texts)} items, but there are {len(examples)} texts.")
    texts = ["" if text is None else text for text in texts]
    for text, example in zip(texts, examples, strict=True):
        _require_text(f"{example.location}: its item of {name}", text)
    return texts


class TextEncoder:
    def __init__(self, config: Config, vocabulary: TextVocabulary) -> None:
        self._config, self._vocabulary, self._converter = config, vocabulary, get_converter(config)

    def encode(self, text: str, include_eos: bool = False) -> list[int]:
        """In a stream, a line break at the end of `text` is an end token in any case."""
        ids = corpus.encode_lines(text, self._vocabulary.encode, self._config)
        if not (include_eos or (self._config.is_stream and text.endswith("\n"))):
            ids.pop()
        return ids

    def _ends_context(self, text: str, context_ids: Ids) -> bool:
        """Whether `text` starts with the line break that ends its context's last line."""
        if not (self._config.is_stream and len(context_ids) and context_ids[-1] != END_ID):
            return False
        first_start = corpus.find_lines(text, self._config)[0][0]
        return first_start > 0

    def encode_example(self, example: Example, context_ids: Ids, include_eos: bool) -> list[Ids]:
        """The ids of its fields. The last starts with the negated `context_ids`."""
        *sources, text = example.fields
        ids = np.array(self.encode(text, include_eos), np.int32)
        if len(context_ids):
            line_break = np.full(int(self._ends_context(text, context_ids)), END_ID, np.int32)
            ids = np.concatenate([np.negative(context_ids), line_break, ids])
        fields: list[Ids] = [*(self.encode(source, True) for source in sources), ids]
        if not self._converter.supports_windows:
            corpus.require_fit(example.location, fields, self._config)
        return fields

    def locate_tokens(self, text: str, context_ids: Ids) -> Iterator[Span]:
        """The span of each of `text`'s ids in `encode_example`, with the end token."""
        if self._ends_context(text, context_ids):
            yield text.index("\n"), text.index("\n") + 1
        for start, stop in corpus.find_lines(text, self._config):
            spans = self._vocabulary.locate_tokens(text[start:stop])
            yield from ((start + a, start + b) for a, b in spans) if start else spans
            yield stop, min(stop + 1, len(text))

    def convert_prompt(self, location: str, ids: list[int]) -> FeatureArrays:
        """`ids` have no end token."""
        if not self._converter.supports_windows:
            corpus.require_fit(location, [[*ids, END_ID], [END_ID]], self._config)
        return self._converter.convert_prompt([*ids, END_ID])
