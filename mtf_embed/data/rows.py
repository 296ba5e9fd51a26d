"""Cuts or packs a corpus's ids into the rows that the model reads."""

import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from mtf_embed.config.schema import Config
from mtf_embed.data.corpus import iterate_blocks
from mtf_embed.data.images import PixelVocabulary
from mtf_embed.data.packing import assign_rows
from mtf_embed.errors import UsageError
from mtf_embed.special_tokens import END_ID, PAD_ID

# Int32 arrays by feature name, padded with zeros. A negative target is read but not scored.
FeatureArrays = dict[str, np.ndarray]
Ids = Sequence[int] | np.ndarray
# Maps an example's fields and its segment id to its features.
Convert = Callable[[Sequence[Ids], int], FeatureArrays]


def add_label(row: FeatureArrays, label: int) -> FeatureArrays:
    return row | {"labels": np.full_like(row["inputs"], label)}


def stack_rows(
    rows: Sequence[FeatureArrays],
    count: int,
    length: int | None,
    round_length: Callable[[int], int] = int,
) -> FeatureArrays:
    """A batch of `count` rows. Without `length`, each feature fits its longest row."""
    batch = {}
    for name, first in rows[0].items():
        if first.ndim == 0:
            batch[name] = np.pad([row[name] for row in rows], (0, count - len(rows)))
            continue
        width = length or round_length(max(len(row[name]) for row in rows))
        batch[name] = np.zeros([count, width], np.int32)
        for padded, row in zip(batch[name], rows, strict=False):
            padded[: len(row[name])] = row[name]
    return batch


class Rows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> FeatureArrays: ...


class ImageRows:
    """One row for each record of pixel ids and a label."""

    def __init__(self, ids: np.ndarray, length: int, convert: Convert) -> None:
        self._records, self._convert = ids.reshape(-1, length + 1), convert

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> FeatureArrays:
        record = self._records[index]
        return add_label(self._convert([record[:-1]], 1), record[-1] - len(PixelVocabulary()))


class WindowRows:
    """Windows over `ids`, `stride` apart. Each id is a scored target in the first that has it."""

    def __init__(self, ids: np.ndarray, start_id: int, length: int, stride: int) -> None:
        self._ids, self._start_id, self._length, self._stride = ids, start_id, length, stride

    def __len__(self) -> int:
        return get_window_start(len(self._ids) - 1, self._length, self._stride) // self._stride + 1

    def __getitem__(self, index: int) -> FeatureArrays:
        start = index * self._stride
        targets = np.array(self._ids[start : start + self._length])
        inputs = np.abs(
            np.concatenate([[self._ids[start - 1] if start else self._start_id], targets[:-1]])
        )
        overlap = self._length - self._stride if index else 0
        targets[:overlap] = -np.abs(targets[:overlap])
        positions = np.arange(len(inputs))
        return {
            "targets": targets,
            "inputs": inputs,
            "positions": positions,
            "segments": np.ones_like(inputs),
        }


def get_default_stride(config: Config) -> int:
    """For scoring and generation: each token has at least half of a window as context."""
    return max(config.sequence_length // 2, 1)


def get_window_start(index: int, length: int, stride: int) -> int:
    """Where the first window that contains `index` starts."""
    return max(-((length - 1 - index) // stride), 0) * stride


class PackedRows:
    """Several examples to a row. With a `stride`, one that is longer than a row has windows."""

    def __init__(
        self,
        ids: np.ndarray,
        config: Config,
        field_count: int,
        convert: Convert,
        stride: int | None,
    ) -> None:
        self._ids, self._field_count, self._convert = ids, field_count, convert
        self._length, self._stride = config.sequence_length, stride
        ends = [start + 1 + np.flatnonzero(block == END_ID) for start, block in iterate_blocks(ids)]
        self._field_starts = np.concatenate([[0], *ends])
        lengths = np.diff(self._field_starts).reshape(-1, field_count)
        if not config.encoder_layers:
            lengths = lengths.sum(1, keepdims=True)
        if lengths.max() > self._length and not stride:
            raise UsageError(
                f"An example has {lengths.max()} tokens, but sequence_length is {self._length}."
            )
        rows = assign_rows(np.minimum(lengths.T, self._length), self._length)
        self._examples = np.argsort(rows, kind="stable")
        starts = np.concatenate([[0], np.bincount(rows).cumsum()])
        repeats = np.ones_like(starts)
        for example in np.flatnonzero(lengths[:, 0] > self._length):
            repeats[rows[example]] = len(self._make_windows(int(example)))
        # Each row's first index in `_examples`, repeated for each window of a long example.
        self._row_starts = starts.repeat(repeats)

    def _get_fields(self, example: int) -> list[np.ndarray]:
        starts = self._field_starts[self._field_count * example :][: self._field_count + 1]
        return [self._ids[start:stop] for start, stop in itertools.pairwise(starts)]

    def _make_windows(self, example: int) -> WindowRows:
        return WindowRows(self._get_fields(example)[0], PAD_ID, self._length, self._stride or 0)

    def __len__(self) -> int:
        return len(self._row_starts) - 1

    def __getitem__(self, index: int) -> FeatureArrays:
        start, stop = self._row_starts[index : index + 2]
        if len(self._get_fields(first := int(self._examples[start]))[0]) > self._length:
            return self._make_windows(first)[index - int(self._row_starts.searchsorted(start))]
        examples = [
            self._convert(self._get_fields(example), segment)
            for segment, example in enumerate(self._examples[start:stop], 1)
        ]
        return {name: np.concatenate([x[name] for x in examples]) for name in examples[0]}
