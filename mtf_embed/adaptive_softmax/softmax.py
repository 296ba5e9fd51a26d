"""The embedding and its output distribution, which share their tables."""

import copy
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from mtf_embed.adaptive_softmax.tables import Table, create_tables
from mtf_embed.compat import mtf, tf
from mtf_embed.config.clusters import Cluster
from mtf_embed.ops.base import is_in_xla_context, pad_axis
from mtf_embed.ops.cross_entropy import cross_entropy
from mtf_embed.ops.dropout import dropout
from mtf_embed.ops.einsum import einsum
from mtf_embed.ops.lookup import lookup
from mtf_embed.ops.reshard import count_preceding, get_replicated_dim, reshard_dimension
from mtf_embed.ops.slicewise import make_indices, map_elementwise, map_slices, transpose

_PADDING_LOG_PROB = -1e9  # The log-probability of the ids that only pad the vocabulary.


class Loss(NamedTuple):
    total: mtf.Tensor
    dropped_tokens: mtf.Tensor  # The tail tokens past a cluster's length_projection_factor.


class AdaptiveSoftmax:
    """Embeds ids and scores them, spending little on the rare ones."""

    def __init__(
        self,
        mesh: mtf.Mesh,
        vocab_dim: mtf.Dimension,
        output_dim: mtf.Dimension,
        variable_dtype: mtf.VariableDType,
        name: str,
        clusters: Sequence[Cluster],
        tail_dropout_rate: float = 0.0,
    ) -> None:
        self.clusters, self.vocab_dim, self.output_dim = clusters, vocab_dim, output_dim
        self._dtype = variable_dtype.activation_dtype
        self._scale = output_dim.size**-0.5
        self._tail_dropout_rate = tail_dropout_rate
        self._tables = create_tables(mesh, name, clusters, vocab_dim, output_dim, variable_dtype)

    def ids_to_embedding(self, ids: mtf.Tensor, context: Any = None) -> mtf.Tensor:
        """Each id's vector. Ids outside the vocabulary give zeros."""
        return _sum(
            table.project_up(
                lookup(table.rows, ids + -table.cluster.start, self._dtype, table.cluster.size)
            )
            for table in self._tables
        )

    def probs_to_embedding(self, probs: mtf.Tensor, context: Any = None) -> mtf.Tensor:
        """The expected vector under distributions over `vocab_dim`. Differentiable in them."""
        token_dims = (probs.shape - self.vocab_dim).dims
        probs = transpose(mtf.cast(probs, self._dtype), [*token_dims, self.vocab_dim])
        probs = reshard_dimension(probs, self.vocab_dim, get_replicated_dim(self.vocab_dim))

        def embed(table: Table) -> mtf.Tensor:
            cluster, (row_dim, width_dim) = table.cluster, table.rows.shape

            def cut(probs: tf.Tensor) -> tf.Tensor:
                part = probs[..., cluster.start : cluster.stop]
                return pad_axis(part, len(token_dims), 0, row_dim.size - cluster.size)

            part = map_slices(cut, [probs], [*token_dims, get_replicated_dim(row_dim)])
            part = reshard_dimension(part, get_replicated_dim(row_dim), row_dim)
            return table.project_up(einsum(part, table.rows, [*token_dims, width_dim]))

        return _sum(map(embed, self._tables))

    def stop_gradient(self) -> Self:
        """The same embedding, except that no gradient reaches its tables."""
        frozen = copy.copy(self)
        frozen._tables = [table.stop_gradient() for table in self._tables]
        return frozen

    def compute_cluster_logits(self, index: int, hidden: mtf.Tensor) -> mtf.Tensor:
        """One cluster's float32 logits, whole. The head's end with one for each tail."""
        table = self._tables[index]
        row_dim = table.rows.shape[0]
        hidden = table.project_down(self._move_width_last(hidden)) * self._scale
        logits = einsum(hidden, table.rows, [*hidden.shape[:-1], row_dim])
        return mtf.cast(reshard_dimension(logits, row_dim, get_replicated_dim(row_dim)), tf.float32)

    def log_probs(self, hidden: mtf.Tensor, valid_id_count: int | None = None) -> mtf.Tensor:
        """Float32 log-probabilities of the whole vocabulary, which is the last dimension.

        The ids from `valid_id_count` on are padding, even where a cluster has rows for them.
        """
        head_size = self.clusters[0].size
        size = min(self.clusters[-1].stop, valid_id_count or self.vocab_dim.size)
        padding = [(0, 0)] * (hidden.shape.ndims - 1) + [(0, self.vocab_dim.size - size)]

        def combine(*logits: tf.Tensor) -> tf.Tensor:
            head, *tails = map(tf.nn.log_softmax, logits)
            parts = [head[..., :head_size]]
            parts += [tail + head[..., head_size + i, None] for i, tail in enumerate(tails)]
            return tf.pad(
                tf.concat(parts, -1)[..., :size], padding, constant_values=_PADDING_LOG_PROB
            )

        logits = [self.compute_cluster_logits(index, hidden) for index in range(len(self.clusters))]
        joined = map_slices(
            combine, logits, [*logits[0].shape[:-1], get_replicated_dim(self.vocab_dim)]
        )
        return reshard_dimension(joined, get_replicated_dim(self.vocab_dim), self.vocab_dim)

    def target_log_probs(self, hidden: mtf.Tensor, targets: mtf.Tensor) -> mtf.Tensor:
        """The log-probability of each target above 0, and 0 for the others. Not differentiable."""
        terms, _ = self._compute_cross_entropies(
            hidden, targets, mtf.to_float(is_positive(targets))
        )
        return -_sum(per_token for _, per_token in terms)

    def compute_loss(
        self,
        hidden: mtf.Tensor,
        targets: mtf.Tensor,
        weights: mtf.Tensor,
        context: Any,
        z_loss: float = 0.0,
        label_smoothing: float = 0.0,
    ) -> Loss:
        """The training loss, summed over the tokens with their float32 `weights`."""
        terms, dropped_tokens = self._compute_cross_entropies(
            hidden, targets, weights, context, z_loss, label_smoothing
        )
        return Loss(_sum(total for total, _ in terms), dropped_tokens)

    def _compute_cross_entropies(
        self,
        hidden: mtf.Tensor,
        targets: mtf.Tensor,
        weights: mtf.Tensor,
        context: Any = None,
        z_loss: float = 0.0,
        smoothing: float = 0.0,
    ) -> tuple[list[tuple[mtf.Tensor, mtf.Tensor]], mtf.Tensor]:
        """Each cluster's summed and per-token losses, and the count of dropped tokens.

        Only training has a `context`.
        """
        hidden = transpose(hidden, [*targets.shape, self.output_dim])
        targets = mtf.cast(targets, tf.int32)
        uniform = smoothing / self.clusters[-1].stop
        terms: list[tuple[mtf.Tensor, mtf.Tensor]] = []
        dropped = [mtf.constant(hidden.mesh, 0.0)]
        for index, table in enumerate(self._tables):
            inputs, member_weights = table.project_down(hidden), weights
            if index:
                member_weights = weights * mtf.to_float(table.contains(targets))
            if index and context is not None:
                inputs = dropout(context, inputs, self._tail_dropout_rate)
                if table.cluster.length_projection_factor < 1:
                    overflow = _find_overflow(
                        member_weights, table.cluster.length_projection_factor
                    )
                    member_weights *= 1 - overflow
                    dropped.append(mtf.reduce_sum(overflow))
            ids_below = table.cluster.size if index else self.clusters[-1].stop
            total, per_token = cross_entropy(
                inputs,
                table.rows,
                self._get_labels(index, targets),
                scale=self._scale,
                label_weight=member_weights * (1 - smoothing),
                smoothing_weight=weights * (uniform * ids_below),
                z_weight=member_weights * z_loss,
                is_sparse=bool(index) and not smoothing,
                dependencies=[per_token for _, per_token in terms[-1:]],
            )
            if smoothing:
                total += self._sum_logits(index, inputs, weights) * -uniform
            terms.append((total, per_token))
        return terms, _sum(dropped)

    def _get_labels(self, index: int, targets: mtf.Tensor) -> mtf.Tensor:
        """Each target's row in a cluster's table, or any valid row if it has none."""
        cluster = self.clusters[index]

        def assert_in_vocabulary(ids: tf.Tensor) -> tf.Operation:
            size, largest = self.clusters[-1].stop, tf.reduce_max(ids)
            return tf.Assert(largest < size, [f"Target outside the {size} ids:", largest])

        def label(ids: tf.Tensor) -> tf.Tensor:
            with tf.control_dependencies(
                [] if index or is_in_xla_context() else [assert_in_vocabulary(ids)]
            ):
                row = tf.clip_by_value(ids - cluster.start, 0, cluster.size - 1)
            for tail in [] if index else self.clusters[1:]:
                row += tf.cast(ids >= tail.start, tf.int32)
            return row

        return map_elementwise(label, targets)

    def _sum_logits(self, index: int, inputs: mtf.Tensor, weights: mtf.Tensor) -> mtf.Tensor:
        """The weighted sum of a cluster's logits, with a tail's row counted for each of its ids."""
        rows = self._tables[index].rows
        row_dim, width_dim = rows.shape
        tail_sizes = [cluster.size for cluster in self.clusters[1:]]

        def count_ids_per_row(row: tf.Tensor) -> tf.Tensor:
            # The last count is for the rows that only pad a sharded table.
            counts = tf.constant([1, *([] if index else tail_sizes), 0], tf.float32)
            offset = row - self.clusters[index].size + 1
            return tf.gather(counts, tf.clip_by_value(offset, 0, counts.shape[0] - 1))

        counts = map_elementwise(count_ids_per_row, make_indices(rows, row_dim), dtype=tf.float32)
        row_sum = einsum(counts, rows, [width_dim])
        return einsum(einsum(weights, inputs, [width_dim]), row_sum, []) * self._scale

    def _move_width_last(self, hidden: mtf.Tensor) -> mtf.Tensor:
        return transpose(hidden, [*(hidden.shape - self.output_dim), self.output_dim])


def _sum(tensors: Iterable[mtf.Tensor]) -> mtf.Tensor:
    return functools.reduce(operator.add, tensors)


def is_positive(x: mtf.Tensor) -> mtf.Tensor:
    return map_elementwise(lambda x: x > 0, x, dtype=tf.bool)


def get_length_dim(x: mtf.Tensor) -> mtf.Dimension:
    return next((dim for dim in x.shape if dim.name == "length"), x.shape[-1])


def _find_overflow(weights: mtf.Tensor, factor: float) -> mtf.Tensor:
    """1 for each weighted token after the first `ceil(factor * length)` of its sequence."""
    length_dim, is_member = get_length_dim(weights), is_positive(weights)
    earlier = count_preceding(is_member, length_dim)
    is_late = mtf.greater_equal(earlier, math.ceil(factor * length_dim.size))
    return mtf.to_float(mtf.logical_and(is_member, is_late))
