"""Tokenizes a corpus into a file of int32 ids, with an end token after each field or line."""

import array
import collections
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized

import numpy as np

from mtf_embed.config.schema import MAX_VOCABULARY_SIZE, Config
from mtf_embed.data.example import Example
from mtf_embed.data.offsets import Span
from mtf_embed.data.pieces import PieceVocabulary
from mtf_embed.data.vocabulary import TextVocabulary, choose_byte_fallback, read_vocabulary
from mtf_embed.data.words import WordVocabulary, make_word_encoder, split_at_spaces
from mtf_embed.errors import UsageError
from mtf_embed.files import Path
from mtf_embed.special_tokens import END_ID, FIRST_ORDINARY_ID, UNKNOWN_ID

Encode = Callable[[str], list[int]]

_BLOCK_IDS = 2**20
_LINE = re.compile(r"(?!\Z)(.*)\n?")

_log = logging.getLogger(__name__)


class ExampleTooLongError(UsageError):
    pass


def find_lines(text: str, config: Config) -> list[Span]:
    """The parts of `text` that each get an end token. In a stream they are lines, as in a file."""
    if "\n" not in text or not config.is_stream:
        return [(0, len(text))]
    lines = (x for x in _LINE.finditer(text) if config.keep_blank_lines or x[1].strip())
    return [line.span(1) for line in lines] or [(0, 0)]


def encode_lines(text: str, encode: Encode, config: Config) -> list[int]:
    ids: list[int] = []
    for start, stop in find_lines(text, config):
        ids += encode(text[start:stop])
        ids.append(END_ID)
    return ids


def encode_example(
    example: Example, encode: Encode, config: Config, must_fit: bool
) -> list[list[int]]:
    """Each field's ids and end token. With `must_fit`, they must fit in one row of the model."""
    fields = [encode_lines(field, encode, config) for field in example.fields]
    if must_fit:
        require_fit(example.location, fields, config)
    return fields


def require_fit(location: str, fields: Sequence[Sized], config: Config) -> None:
    needed = (max if config.encoder_layers else sum)(map(len, fields))
    if needed > config.sequence_length:
        raise ExampleTooLongError(
            f"{location}: {needed} tokens, but sequence_length is {config.sequence_length}."
        )


def write_ids(
    examples: Iterable[Example], encode: Encode, config: Config, path: Path, must_fit: bool
) -> int:
    """Returns the UTF-8 size of the last fields, with their line feeds."""
    skipped_count, byte_count = 0, 0
    with open(path, "wb") as file:
        for example in examples:
            try:
                for ids in encode_example(example, encode, config, must_fit):
                    file.write(array.array("i", ids))
                byte_count += len(example.fields[-1].encode()) + 1
            except ExampleTooLongError as error:
                if not config.skip_long_examples:
                    raise UsageError(f"{error} Increase it, or set skip_long_examples.") from None
                skipped_count += 1
        if not file.tell():
            raise UsageError(f"No example fits in sequence_length, {config.sequence_length}.")
    if skipped_count:
        _log.warning("Skipped %d example(s) longer than sequence_length.", skipped_count)
    return byte_count


def open_ids(path: Path) -> np.ndarray:
    return np.memmap(path, np.int32, "r")


def iterate_blocks(ids: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Views of `ids` with their offsets, small enough to process in memory."""
    return ((start, ids[start : start + _BLOCK_IDS]) for start in range(0, len(ids), _BLOCK_IDS))


def count_ids(ids: np.ndarray, vocabulary_size: int) -> np.ndarray:
    """Ids past the vocabulary are only ever read, and count as unknown."""
    counts = np.zeros(vocabulary_size, np.int64)
    for _, block in iterate_blocks(ids):
        known = np.where(block < vocabulary_size, block, UNKNOWN_ID)
        counts += np.bincount(known, minlength=vocabulary_size)
    return counts


def tokenize(
    examples: Callable[[], Iterable[Example]], config: Config, path: Path
) -> TextVocabulary:
    """Writes the corpus's ids to `path`, and returns the vocabulary that `config` asks for."""
    vocabulary: TextVocabulary
    is_built_from_words = (
        config.vocabulary in ("words", "whitespace") and not config.vocabulary_file
    )
    if (config.min_count or 1) > 1 and not is_built_from_words:
        raise UsageError("min_count applies only to a word vocabulary built from the corpus.")
    if config.vocabulary_file:
        vocabulary = read_vocabulary(config.vocabulary_file, config)
        if len(vocabulary) > (config.vocabulary_size or MAX_VOCABULARY_SIZE):
            raise UsageError(
                f"{config.vocabulary_file} has {len(vocabulary)} ids, more than vocabulary_size "
                f"or the limit of {MAX_VOCABULARY_SIZE:,}."
            )
    elif config.vocabulary == "sentencepiece":
        texts = (field for example in examples() for field in example.fields)
        vocabulary = PieceVocabulary.train(
            texts, config.vocabulary_size, choose_byte_fallback(config)
        )
    elif config.vocabulary == "tokenizers":
        raise UsageError('vocabulary = "tokenizers" needs a tokenizer.json as vocabulary_file.')
    else:
        return _build_words_and_tokenize(examples, config, path)
    write_ids(examples(), vocabulary.encode, config, path, not config.is_stream)
    return vocabulary


def _build_words_and_tokenize(
    examples: Callable[[], Iterable[Example]], config: Config, path: Path
) -> WordVocabulary:
    """Numbers the words as they come, builds the vocabulary from their counts, and renumbers."""
    splits_punctuation, is_open = config.vocabulary == "words", choose_byte_fallback(config)
    seen: dict[str, int] = collections.defaultdict(itertools.count(FIRST_ORDINARY_ID).__next__)

    def number_chunks(text: str) -> list[int]:
        return list(map(seen.__getitem__, split_at_spaces(text)))

    encode = (
        make_word_encoder(lambda token: [seen[token]], True)
        if splits_punctuation
        else number_chunks
    )
    write_ids(examples(), encode, config, path, must_fit=False)
    numbers = open_ids(path)
    counts = count_ids(numbers, FIRST_ORDINARY_ID + len(seen))[FIRST_ORDINARY_ID:]
    # The words seen once are about as frequent as unseen ones will be, so they teach their cost.
    min_count = config.min_count or (2 if is_open and not config.clusters else 1)
    max_size = config.vocabulary_size or (config.token_count if is_open else None)
    vocabulary = WordVocabulary.build(
        dict(zip(seen, counts.tolist(), strict=True)),
        min_count,
        max_size,
        splits_punctuation,
        is_open,
    )
    if len(vocabulary) > MAX_VOCABULARY_SIZE:
        raise UsageError(f"Over {MAX_VOCABULARY_SIZE:,} words: set min_count or vocabulary_size.")
    os.remove(path)  # The memory map stays valid.
    if config.is_stream:
        _renumber(
            numbers, [[END_ID]] * FIRST_ORDINARY_ID + list(map(vocabulary.encode_token, seen)), path
        )
    else:  # Only the final ids show whether an example fits.
        write_ids(examples(), vocabulary.encode, config, path, not config.is_stream)
    return vocabulary


def _renumber(numbers: np.ndarray, replacements: list[list[int]], path: Path) -> None:
    """Writes `replacements[number]` for each number."""
    lengths = np.fromiter(map(len, replacements), np.int64)
    flat, stops = (
        np.fromiter(itertools.chain.from_iterable(replacements), np.int32),
        lengths.cumsum(),
    )
    with open(path, "wb") as file:
        for _, block in iterate_blocks(numbers):
            own = lengths[block]
            shifts = np.repeat(stops[block] - own.cumsum(), own)
            file.write(flat[shifts + np.arange(len(shifts))].data)
