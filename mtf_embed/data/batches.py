"""The training batches, which can start at any step."""

import functools
import itertools
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mtf_embed.config.schema import Config
from mtf_embed.data.converters import get_converter
from mtf_embed.data.rows import FeatureArrays, Rows


def iterate_batches(
    rows: Rows, config: Config, rows_read: int, local_rows: Sequence[int]
) -> Generator[FeatureArrays, None, None]:
    """Endless batches, from after the first `rows_read` rows. Each epoch has its own order.

    Only the `local_rows` of a batch are read; the others, which other hosts read, are zeros.
    The next batch is made in a thread while the caller uses this one.
    """
    names, shape = get_converter(config).feature_names, (config.batch_size, config.sequence_length)

    @functools.lru_cache(maxsize=2)
    def get_order(epoch: int) -> np.ndarray:
        return np.random.default_rng([config.seed, epoch]).permutation(len(rows))

    def make_batch(first: int) -> FeatureArrays:
        batch = {name: np.zeros(shape, np.int32) for name in names}
        for index in local_rows:
            epoch, position = divmod(first + index, len(rows))
            row = rows[get_order(epoch)[position]]
            for name in names:
                batch[name][index, : len(row[name])] = row[name]
        return batch

    with ThreadPoolExecutor(1) as pool:
        starts = itertools.count(rows_read, config.batch_size)
        futures = (pool.submit(make_batch, start) for start in starts)
        for current, _ in itertools.pairwise(futures):
            yield current.result()
