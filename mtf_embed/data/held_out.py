"""Validation and test data."""

import hashlib
import logging
from typing import NamedTuple

import numpy as np

from mtf_embed.config.schema import Config
from mtf_embed.data import corpus
from mtf_embed.data.converters import get_converter
from mtf_embed.data.rows import Rows
from mtf_embed.data.sources import Source
from mtf_embed.data.token_cache import make_temporary_path
from mtf_embed.data.vocabulary import Vocabulary

_log = logging.getLogger(__name__)


class HeldOut(NamedTuple):
    rows: Rows
    digest: str  # Two losses are comparable only if this is the same.
    counts: np.ndarray  # Of each id.
    byte_count: int
    unknown_ids: tuple[int, ...]


def get_unknown_ids(vocabulary: Vocabulary) -> tuple[int, ...]:
    return () if vocabulary.is_open else vocabulary.unknown_ids


def count_unknown(targets: np.ndarray, unknown_ids: tuple[int, ...], vocabulary_size: int) -> int:
    """A word that only frozen vectors have is predicted as unknown too."""
    if not unknown_ids:
        return 0
    reserved, own = unknown_ids
    is_unknown = (targets == reserved) | (targets == own) | (targets >= vocabulary_size)
    return int(np.count_nonzero(is_unknown))


def load_held_out(
    source: Source, vocabulary: Vocabulary, config: Config, stride: int | None = None
) -> HeldOut:
    """The ids are on disk for as long as their memory map lasts."""
    converter = get_converter(config)
    stride = converter.resolve_stride(stride, config.sequence_length)
    with make_temporary_path() as path:
        byte_count = converter.write_ids(
            source.iterate_examples(), vocabulary, path, has_windows=True
        )
        ids = corpus.open_ids(path)
    counts, unknown_ids = corpus.count_ids(ids, len(vocabulary)), get_unknown_ids(vocabulary)
    if fraction := counts[sorted(set(unknown_ids))].sum() / len(ids):
        _log.info("%.2f%% of %s is outside the vocabulary.", 100 * fraction, source.name)
    checksum = hashlib.sha256(ids.data)
    checksum.update(f"{config.sequence_length} {config.attention_span}".encode())
    return HeldOut(
        converter.make_rows(ids, stride), checksum.hexdigest(), counts, byte_count, unknown_ids
    )
