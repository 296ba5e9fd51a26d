"""Pretrained word vectors, memory-mapped from a cache that every model on the machine shares."""

import contextlib
import hashlib
import logging
import mmap
import os
import pathlib
import sqlite3
import threading
import unicodedata
from collections.abc import Iterable

import filelock
import numpy as np

from mtf_embed import files
from mtf_embed.data.vector_files import read_blocks
from mtf_embed.errors import UsageError
from mtf_embed.files import Path

_MAPPED_ROWS = 64

_log = logging.getLogger(__name__)


class Vectors:
    """The vectors of a GloVe, word2vec or fastText file. Of a repeated word, the first counts.

    The first use of a file converts it into `$XDG_CACHE_HOME/mtf_embed`; later ones are instant.
    With a `checksum`, a file that has another is refused.
    """

    def __init__(self, path: Path, checksum: str | None = None) -> None:
        if not os.path.isfile(path):
            raise UsageError(
                f"There is no local vectors file {path}. If it has moved, set vectors_file again."
            )
        cache = files.get_cache_directory("vectors")
        self.checksum = _compute_file_checksum(path, cache)
        if checksum not in (None, self.checksum):
            raise UsageError(f"{path} is not the vectors file that this model was trained with.")
        table, index = cache / f"{self.checksum}.float32", cache / f"{self.checksum}.sqlite"
        with filelock.FileLock(cache / f"{self.checksum}.lock"):
            if not (table.exists() and index.exists()):
                _convert_to_cache(path, table, index)
        self._index_lock = threading.Lock()
        self._index = sqlite3.connect(index, check_same_thread=False)
        self._count, self.width = self._index.execute("SELECT * FROM shape").fetchone()
        with open(table, "rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._map.madvise(mmap.MADV_RANDOM)
        self._table = np.frombuffer(self._map, "<f4").reshape(-1, self.width)

    def __len__(self) -> int:
        return self._count

    def __contains__(self, word: str) -> bool:
        return self.find_row(word) >= 0

    def __getitem__(self, word: str) -> np.ndarray:
        if word not in self:
            raise KeyError(word)
        return self.gather_rows([self.find_row(word)])[0]

    def find_row(self, word: str) -> int:
        """The word's row index in the file, or -1."""
        query = "SELECT row FROM words WHERE word = ?"
        with self._index_lock:  # Threads would share the connection's cached statement.
            rows = self._index.execute(query, [unicodedata.normalize("NFC", word)]).fetchall()
        return rows[0][0] if rows else -1

    def gather_rows(self, rows: Iterable[int] | np.ndarray) -> np.ndarray:
        """The vectors in these rows, with zeros for -1."""
        distinct, inverse = np.unique(np.asarray(rows), return_inverse=True)
        vectors = np.zeros([len(distinct), self.width], np.float32)
        for start in range(np.searchsorted(distinct, 0), len(distinct), _MAPPED_ROWS):
            vectors[start : start + _MAPPED_ROWS] = self._table[distinct[start:][:_MAPPED_ROWS]]
            # Reading a row maps many pages around it. They stay in the system's cache.
            self._map.madvise(mmap.MADV_DONTNEED)
        return vectors[inverse.reshape(np.shape(rows))]  # type: ignore[arg-type]


def _compute_file_checksum(path: Path, cache: pathlib.Path) -> str:
    """The file's SHA-256, which is remembered for as long as the file is untouched."""
    status = os.stat(path)
    identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    checksum_file = cache / f"{'-'.join(map(str, identity))}.sha256"
    with filelock.FileLock(cache / "checksums.lock"):
        if not checksum_file.exists():
            with open(path, "rb") as file:
                checksum = hashlib.file_digest(file, "sha256")
            files.write_bytes(checksum_file, checksum.hexdigest().encode())
    return checksum_file.read_text()


def _convert_to_cache(source: Path, table_path: pathlib.Path, index_path: pathlib.Path) -> None:
    _log.info("Converting %s into %s, once.", source, table_path.parent)
    with (
        files.write_atomically(index_path) as index_file,
        files.write_atomically(table_path) as table_file,
        contextlib.closing(sqlite3.connect(index_file)) as index,
        open(table_file, "wb") as table,
    ):
        index.execute("PRAGMA journal_mode = OFF")
        index.execute("CREATE TABLE words (word TEXT PRIMARY KEY, row INTEGER) WITHOUT ROWID")
        first = 0
        for words, vectors in read_blocks(source):
            table.write(vectors.astype("<f4").tobytes())
            rows = [(unicodedata.normalize("NFC", w), i) for i, w in enumerate(words, first)]
            index.executemany("INSERT OR IGNORE INTO words VALUES (?, ?)", rows)
            first += len(words)
        index.execute(f"CREATE TABLE shape AS SELECT COUNT(*), {vectors.shape[1]} FROM words")
        index.commit()
