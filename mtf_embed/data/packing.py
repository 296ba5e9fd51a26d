"""Chooses which examples share a row, so that little of a batch is padding."""

import math

import numpy as np

# A group of examples fills about this many rows, of which the last is partly empty. The time to
# pack grows in proportion.
_GROUP_ROWS = 64


def assign_rows(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The row of each example, by first-fit decreasing. Rows are numbered from 0, without gaps.

    `lengths` is [sequences, examples], from 1 to `capacity`, which each sequence of a row holds.
    """
    sequence_count, example_count = lengths.shape
    group_count = math.ceil(lengths.max(0).sum() / (_GROUP_ROWS * capacity))
    # The groups interleave, so they have similar lengths even in a sorted corpus.
    lengths = np.pad(lengths.astype(np.int32), [(0, 0), (0, -example_count % group_count)])
    lengths = lengths.reshape(sequence_count, -1, group_count)
    longest, groups = lengths.max(0), np.arange(group_count)
    # Under first fit, any two rows together hold more than `capacity`.
    max_rows = 2 * longest.sum(0).max() // capacity + 1
    free = np.full([sequence_count, group_count, max_rows], capacity, np.int32)
    rows = np.zeros_like(longest)
    # Each iteration assigns one example of every group.
    for indices in np.argsort(-longest, 0, kind="stable"):
        needed = lengths[:, indices, groups]
        rows[indices, groups] = chosen = (free >= needed[..., None]).all(0).argmax(1)
        free[:, groups, chosen] -= needed
    row_counts = rows.max(0) + 1
    return (rows + row_counts.cumsum() - row_counts).ravel()[:example_count]
