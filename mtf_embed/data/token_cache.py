"""Tokenized corpora, kept outside the model directory, since the ids give the text back.

A file has the int32 ids and then their CRC-32. Its name is a hash of all that shapes them.
"""

import contextlib
import hashlib
import json
import logging
import os
import pathlib
import tempfile
import zlib
from collections.abc import Iterator

import numpy as np

from mtf_embed import files
from mtf_embed.config.schema import Config
from mtf_embed.data import corpus
from mtf_embed.data.converters import get_converter
from mtf_embed.data.sources import Source
from mtf_embed.data.vocabulary import Vocabulary, compute_vocabulary_checksum

_log = logging.getLogger(__name__)


def _get_path(digest: str, vocabulary: Vocabulary, config: Config) -> pathlib.Path:
    key = [digest, compute_vocabulary_checksum(vocabulary), config.vocabulary]
    key += [
        json.dumps(
            [
                config.image_shape,
                config.num_classes,
                len(get_converter(config).field_names),
                config.is_stream,
                config.keep_blank_lines,
            ]
        )
    ]
    if not config.is_stream and config.skip_long_examples:
        key += [json.dumps([config.sequence_length, bool(config.encoder_layers)])]
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()
    return files.get_cache_directory("tokens") / f"{name}.ids"


def _compute_crc(ids: np.ndarray) -> bytes:
    return zlib.crc32(ids.data).to_bytes(4, "little")


def find_ids(digest: str, vocabulary: Vocabulary, config: Config) -> np.ndarray | None:
    """The cached ids of the corpus that has `digest`, unless they are missing or damaged."""
    path = _get_path(digest, vocabulary, config)
    with contextlib.suppress(FileNotFoundError, ValueError):
        content = corpus.open_ids(path)
        if len(content) > 1 and _compute_crc(content[:-1]) == content[-1:].tobytes():
            return content[:-1]
    return None


@contextlib.contextmanager
def make_temporary_path() -> Iterator[str]:
    with tempfile.TemporaryDirectory(dir=files.get_cache_directory("tokens")) as directory:
        yield os.path.join(directory, "ids")


def tokenize_corpus(
    source: Source, vocabulary: Vocabulary | None, config: Config
) -> tuple[Vocabulary, np.ndarray]:
    """Without a `vocabulary`, it builds the one that `config` asks for."""
    if vocabulary and (ids := find_ids(source.digest, vocabulary, config)) is not None:
        return vocabulary, ids
    _log.info("Tokenizing %s.", source.name)
    with make_temporary_path() as path:
        if vocabulary:
            get_converter(config).write_ids(source.iterate_examples(), vocabulary, path)
        else:
            vocabulary = get_converter(config).tokenize(source.iterate_examples, path)
        ids = corpus.open_ids(path)
        with open(path, "ab") as file:
            file.write(_compute_crc(ids))
        os.replace(path, _get_path(source.digest, vocabulary, config))
    return vocabulary, ids
