"""Runs two batches at once, so that one's matmuls fill the cores while the other's ops can't."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from mtf_embed.config.schema import Config

Batch = TypeVar("Batch")
Output = TypeVar("Output")

_THREADS = 2
# Caches keep activations for every layer, while attention's logits live in one layer at a time.
_MAX_ACTIVATIONS, _MAX_ATTENTION_LOGITS = 2**23, 2**25


def has_small_batches(config: Config, beams: int) -> bool:
    """Whether a second batch needs little memory. Larger ones keep the cores busy anyway."""
    rows, length = config.batch_size * beams, config.sequence_length
    activations = rows * (length * config.d_model + config.token_count)
    attention_logits = config.batch_size * config.num_heads * length**2
    return activations <= _MAX_ACTIVATIONS and attention_logits <= _MAX_ATTENTION_LOGITS


def map_overlapped(run: Callable[[Batch], Output], batches: Iterable[Batch]) -> Iterator[Output]:
    """`map(run, batches)`. Unlike a pool's own `map`, it reads only a few batches ahead."""
    batches = iter(batches)
    first = list(itertools.islice(batches, _THREADS))
    if len(first) < _THREADS:
        yield from map(run, first)
        return
    pool, pending = ThreadPoolExecutor(_THREADS), collections.deque[Future[Output]]()
    try:
        for batch in itertools.chain(first, batches):
            pending.append(pool.submit(run, batch))
            if len(pending) > 2 * _THREADS:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    finally:
        pool.shutdown(cancel_futures=True)
