"""The next token's distribution, with each tail computed only where it can matter.

A tail's row in the head is the probability of the whole tail, so it bounds every token in it.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mtf_embed.compat import tf
from mtf_embed.config.clusters import Cluster
from mtf_embed.decoding.selection import Pair, sample_categorical, top_k
from mtf_embed.kernels import MASK_VALUE
from mtf_embed.ops.base import get_shape_list
from mtf_embed.ops.routing import RowIndices, RowSelection


class _TailLogits(NamedTuple):
    """Logits, and each row's shift to the head's scale. Most uses shift only a few of them."""

    logits: tf.Tensor
    shift: tf.Tensor


def make_token_masks(
    clusters: Sequence[Cluster], first_id: int, blocked_ids: tf.Tensor, masks_tails: bool
) -> list[tf.Tensor]:
    """For the head's logits and perhaps each tail's: 0 where a token may be chosen."""
    masks = []
    for cluster in clusters if masks_tails else clusters[:1]:
        ids = tf.range(cluster.start, cluster.stop)
        is_blocked = (ids < first_id) | tf.reduce_any(tf.equal(ids, blocked_ids[:, None]), 0)
        masks.append(tf.where_v2(is_blocked, MASK_VALUE, 0.0))
    return masks


class NextTokenDistribution:
    """Distributions for some rows.

    Args:
      clusters: the head and the tails.
      head_logits: [rows, head ids + tails].
      tail_logits: maps a cluster's index and some rows to their logits in that cluster.
      masks: from `make_token_masks`.
      banned_ids: [rows, any number], more ids that each row can't have.
    """

    def __init__(
        self,
        clusters: Sequence[Cluster],
        head_logits: tf.Tensor,
        tail_logits: Callable[[int, RowIndices], tf.Tensor],
        masks: Sequence[tf.Tensor],
        banned_ids: tf.Tensor | None = None,
    ) -> None:
        self._clusters, self._tail_logits = clusters, tail_logits
        self._rows, self._masks = get_shape_list(head_logits)[0], masks
        head_size = clusters[0].size
        # Comparisons within a row don't need the normalizer, so most searches never compute it.
        self._logsumexp = _compute_logsumexp(head_logits)[:, None]
        self._bounds = tf.unstack(head_logits[:, head_size:], axis=1)
        head_mask = tf.pad(masks[0], [(0, len(clusters) - 1)], constant_values=MASK_VALUE)
        self._banned_ids, self._head = banned_ids, head_logits + head_mask
        if banned_ids is not None:
            self._head = _mask_ids(self._head, banned_ids, clusters[0])

    def get_top_k(
        self, k: int | tf.Tensor, scores: tf.Tensor | None = None, capacity: int | None = None
    ) -> Pair:
        """Each row's `k` likeliest tokens, best first: their logits and their ids.

        With `scores`, [groups, rows in a group], it gives log-probabilities plus the row's score,
        and only the `k` best of each group as a whole are sure to be right. With a `capacity`, the
        results have that many columns, of which those past `k` are impossible.
        """
        offsets, width = tf.zeros([self._rows, 1]), capacity or k
        if scores is not None:
            offsets = tf.reshape(scores, [-1, 1]) - self._logsumexp
        logits, ids = top_k(self._head, width)
        best = logits + offsets, ids
        for index, bound in enumerate(self._bounds, start=1):
            threshold = best[0][:, k - 1]
            if scores is not None:
                groups, size = get_shape_list(scores)
                pooled = tf.math.top_k(tf.reshape(best[0], [groups, -1]), width).values
                threshold = tf.reshape(tf.tile(pooled[:, k - 1, None], [1, size]), [-1])

            def merge_tail_top_k(
                rows: RowIndices, tail: _TailLogits, start: int, old: Pair
            ) -> Pair:
                values, ids = top_k(tail.logits, width)
                values += tail.shift[:, None] + rows.gather_rows(offsets)
                values = tf.concat([rows.gather_rows(old[0]), values], 1)
                ids = tf.concat([rows.gather_rows(old[1]), ids + start], 1)
                values, order = tf.math.top_k(values, width)
                return values, tf.gather(ids, order, batch_dims=1)

            best = self._merge_tail(
                index, offsets[:, 0] + bound > threshold, merge_tail_top_k, best
            )
        if capacity:
            return tf.where_v2(tf.range(capacity) < k, best[0], MASK_VALUE), best[1]
        return best

    def sample(self, temperature: tf.Tensor, uniform: Callable[[int], tf.Tensor]) -> tf.Tensor:
        """Draws from the probabilities to the power `1 / temperature`.

        A cluster is chosen by Gumbel-max sampling, and a tail is evaluated only if an upper
        bound on its probability could be chosen. At temperature 1 the bound is exact.
        """

        def sample_gumbel(index: int) -> tf.Tensor:
            return -tf.log(-tf.log(uniform(index + 1)))

        def sample_cluster(logits: tf.Tensor, noise: tf.Tensor, choice: tf.Tensor) -> Pair:
            max_logit = tf.reduce_max(logits, 1)
            weights = tf.exp((logits - max_logit[:, None]) / temperature)
            logsumexp = max_logit / temperature + tf.log(tf.reduce_sum(weights, 1))
            return logsumexp + noise, sample_categorical(weights, choice)

        choice = uniform(0)
        best_sample = sample_cluster(self._head, sample_gumbel(0), choice)
        for index, bound in enumerate(self._bounds, start=1):
            noise = sample_gumbel(index)
            # Above temperature 1, a uniform distribution maximizes a tail's probability.
            slack = tf.maximum(1 - 1 / temperature, 0.0) * math.log(self._clusters[index].size)

            def merge_tail_sample(
                rows: RowIndices, tail: _TailLogits, start: int, old: Pair, noise: tf.Tensor = noise
            ) -> Pair:
                noise = rows.gather_rows(noise) + tail.shift / temperature
                score, ids = sample_cluster(tail.logits, noise, rows.gather_rows(choice))
                is_better = score > rows.gather_rows(old[0])
                return (
                    tf.where_v2(is_better, score, rows.gather_rows(old[0])),
                    tf.where_v2(is_better, ids + start, rows.gather_rows(old[1])),
                )

            is_needed = bound / temperature + slack + noise > best_sample[0]
            best_sample = self._merge_tail(index, is_needed, merge_tail_sample, best_sample)
        return best_sample[1]

    def compute_log_probs(self) -> tf.Tensor:
        """[rows, vocabulary], from every cluster."""
        rows = RowSelection(tf.ones([self._rows], tf.bool)).select_all()
        head = self._head[:, : self._clusters[0].size] - self._logsumexp
        tails = [self._compute_tail(index, rows) for index in range(1, len(self._clusters))]
        parts = [tail.logits + (tail.shift[:, None] - self._logsumexp) for tail in tails]
        return tf.concat([head, *parts], 1)

    def _compute_tail(self, index: int, rows: RowIndices) -> _TailLogits:
        logits = self._tail_logits(index, rows)
        shift = rows.gather_rows(self._bounds[index - 1]) - _compute_logsumexp(logits)
        if self._banned_ids is not None:
            logits = _mask_ids(logits, rows.gather_rows(self._banned_ids), self._clusters[index])
        return _TailLogits(
            logits + self._masks[index] if index < len(self._masks) else logits, shift
        )

    def _merge_tail(
        self,
        index: int,
        is_needed: tf.Tensor,
        merge: Callable[[RowIndices, _TailLogits, int, Pair], Pair],
        old: Pair,
    ) -> Pair:
        """Computes a tail for the rows that need it, and replaces their part of `old`."""

        def evaluate_tail() -> Pair:
            rows = RowSelection(is_needed).select_all()
            new = merge(rows, self._compute_tail(index, rows), self._clusters[index].start, old)
            return rows.scatter_update_rows(old[0], new[0]), rows.scatter_update_rows(
                old[1], new[1]
            )

        if index < len(self._masks):
            is_needed &= tf.reduce_max(self._masks[index]) > MASK_VALUE
        return tf.cond(tf.reduce_any(is_needed), evaluate_tail, lambda: old)


def _mask_ids(logits: tf.Tensor, ids: tf.Tensor, cluster: Cluster) -> tf.Tensor:
    is_member = (ids >= cluster.start) & (ids < cluster.stop)
    rows = tf.range(get_shape_list(ids)[0])[:, None] + tf.zeros_like(ids)
    indices = tf.stack([rows, tf.where_v2(is_member, ids - cluster.start, 0)], 2)
    return tf.tensor_scatter_nd_add(logits, indices, tf.where_v2(is_member, MASK_VALUE, 0.0))


def _compute_logsumexp(logits: tf.Tensor) -> tf.Tensor:
    max_logit = tf.reduce_max(logits, 1)
    return max_logit + tf.log(tf.reduce_sum(tf.exp(logits - max_logit[:, None]), 1))
