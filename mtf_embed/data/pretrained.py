"""How a model uses pretrained vectors: as frozen inputs, or as its tables' initial values."""

import logging
from collections.abc import Iterator

import numpy as np

from mtf_embed.config.clusters import INPUT_EMBEDDING, list_table_names
from mtf_embed.config.schema import Config
from mtf_embed.data.vectors import Vectors
from mtf_embed.data.vocabulary import Vocabulary
from mtf_embed.data.words import WordVocabulary
from mtf_embed.errors import UsageError
from mtf_embed.special_tokens import FIRST_ORDINARY_ID, UNKNOWN_ID

_log = logging.getLogger(__name__)


class Pretrained:
    """Joins a vocabulary's ids to the rows of a vectors file."""

    def __init__(self, vectors: Vectors, vocabulary: Vocabulary) -> None:
        assert isinstance(vocabulary, WordVocabulary)
        self.vectors, self._vocabulary = vectors, vocabulary
        self._rows = np.array(
            [-1] * FIRST_ORDINARY_ID + list(map(self._find_row, vocabulary.list_spellings()))
        )
        # No file has vectors for bytes. Any distinct ones let the model read what it spells.
        self._byte_ids = np.array(vocabulary.list_byte_ids(), np.int64)
        self._byte_vectors = (
            np.random.RandomState(0).normal(size=[256, vectors.width]) * vectors.width**-0.5
        )

    def _find_row(self, word: str) -> int:
        row = self.vectors.find_row(word)
        return self.vectors.find_row(word.lower()) if row < 0 else row

    def measure_coverage(self, counts: np.ndarray) -> dict[str, float]:
        """The fractions of the vocabulary's words and of the corpus's that have a vector."""
        others = [*range(FIRST_ORDINARY_ID), *self._byte_ids]
        has_vector, counts = np.delete(self._rows, others) >= 0, np.delete(counts, others)
        if not has_vector.any():
            raise UsageError("The vectors file has none of the vocabulary's words.")
        words, tokens = has_vector.mean(), counts[has_vector].sum() / max(counts.sum(), 1)
        _log.info("The vectors cover %.1f%% of words, %.1f%% of tokens.", 100 * words, 100 * tokens)
        return {"words": float(words), "tokens": float(tokens)}

    def get_unseen_id(self, word: str) -> int:
        """A word that only the file has gets an id past the vocabulary."""
        row = self._find_row(word)
        return UNKNOWN_ID if row < 0 else len(self._rows) + row

    def look_up_vectors(self, ids: np.ndarray) -> np.ndarray:
        """Each id's vector, then a flag for each reserved id. Without a vector it is unknown."""
        size = len(self._rows)
        rows = np.where(ids < size, self._rows[np.minimum(ids, size - 1)], ids - size)
        reserved = np.where(rows < 0, np.minimum(ids, UNKNOWN_ID), -1)
        flags = reserved[..., None] == np.arange(FIRST_ORDINARY_ID)
        vectors = self.vectors.gather_rows(rows)
        is_byte = np.isin(ids, self._byte_ids)
        vectors[is_byte] = self._byte_vectors[np.sort(self._byte_ids).searchsorted(ids[is_byte])]
        return np.concatenate([vectors, flags], -1, dtype=np.float32)

    def list_tables(self, config: Config) -> Iterator[tuple[str, int, int]]:
        """The name, first id and number of ids of each of the embedding's tables."""
        clusters = config.parsed_clusters
        names = list_table_names(INPUT_EMBEDDING, [x.width for x in clusters], config.d_model)
        for index, cluster in enumerate(clusters):
            if cluster.width != self.vectors.width:
                raise UsageError(
                    f"The vectors have width {self.vectors.width}, but cluster {index} has "
                    f"embedding_size {cluster.width}."
                )
            yield names[index].rows, cluster.start, cluster.size

    def copy_vectors(self, table: np.ndarray, first_id: int, id_count: int) -> None:
        """Overwrites those of the first `id_count` rows of `table` that have a vector."""
        rows = self._rows[first_id : first_id + max(id_count, 0)]
        table[np.flatnonzero(rows >= 0)] = self.vectors.gather_rows(rows[rows >= 0])


def attach_vectors(
    config: Config, vocabulary: Vocabulary, checksum: str | None
) -> Pretrained | None:
    """Opens the vectors. If they stay frozen, `vocabulary` learns of the words that they add."""
    if config.vectors_file is None:
        return None
    pretrained = Pretrained(Vectors(config.vectors_file, checksum), vocabulary)
    if config.has_frozen_vectors:
        assert isinstance(vocabulary, WordVocabulary)
        vocabulary.set_unseen_encoder(pretrained.get_unseen_id)
    return pretrained
