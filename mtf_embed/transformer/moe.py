"""A mixture of experts with top-2 routing."""

import dataclasses
from typing import Any, NamedTuple

from mtf_embed.compat import mtf, tf
from mtf_embed.kernels import MASK_VALUE
from mtf_embed.ops.base import get_mesh_impl, get_shape_list
from mtf_embed.ops.dropout import apply_dropout_mask, is_dropout_active, make_token_keys
from mtf_embed.ops.grouped_matmul import RowGroups
from mtf_embed.ops.kernel_calls import has_fused_kernels
from mtf_embed.ops.onednn import dispatch_matmul
from mtf_embed.ops.reshard import get_replicated_dim, reshard_dimension
from mtf_embed.ops.routing import RowIndices, RowSelection
from mtf_embed.ops.slicewise import make_indices, map_slices, map_slices_to_outputs
from mtf_embed.transformer.context import Context
from mtf_embed.transformer.layer import Layer, apply_dense, create_matrix
from mtf_embed.transformer.masks import get_segment_ids

_EXPERTS_PER_TOKEN = 2


def _route_top2(logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns the router's probabilities, 1 for each token's two experts, and their gates."""
    logits = tf.cast(logits, tf.float32)
    top_experts = tf.math.top_k(tf.stop_gradient(logits), _EXPERTS_PER_TOKEN).indices
    is_chosen = tf.reduce_any(tf.equal(top_experts[..., None], tf.range(logits.shape[-1])), -2)
    gates = tf.nn.softmax(tf.where_v2(is_chosen, logits, MASK_VALUE))
    return tf.nn.softmax(logits), tf.cast(is_chosen, tf.int32), gates


class _Operands(NamedTuple):
    """One device's tokens, flattened, and its experts."""

    tokens: tf.Tensor
    gates: tf.Tensor
    wi: tf.Tensor
    wo: tf.Tensor
    dropout_keys: tf.Tensor | None = None
    expert_ids: tf.Tensor | None = None


@dataclasses.dataclass(eq=False)
class MixtureOfExperts(Layer):
    """Sends each token through its two best experts, each a dense, ReLU, dense. None is dropped."""

    d_ff: int = 2048
    num_experts: int = 8
    balancing_loss: float = 0.01
    dropout_rate: float = 0.0

    supports_open_shapes = True

    def call(self, context: Context, x: mtf.Tensor) -> mtf.Tensor:
        *token_dims, d_model = x.shape
        experts = mtf.Dimension("experts", self.num_experts)
        d_ff = mtf.Dimension("expert_d_ff", self.d_ff)
        logits = apply_dense(context, "router", x, [get_replicated_dim(experts)], [d_model])
        outputs = [(logits.shape, dtype) for dtype in (tf.float32, tf.int32, tf.float32)]
        probs, chosen, gates = map_slices_to_outputs(_route_top2, [logits], outputs)
        if context.train and context.losses is not None and self.balancing_loss:
            context.losses.append(
                _compute_load_balancing_loss(context, probs, chosen) * self.balancing_loss
            )

        inputs = [
            x,
            reshard_dimension(gates, get_replicated_dim(experts), experts),
            create_matrix(context, "wi", [experts, d_ff], [d_model]),
            create_matrix(context, "wo", [experts, d_model], [d_ff]),
        ]
        if is_dropout_active(context, self.dropout_rate):
            inputs += [make_token_keys(context, token_dims), make_indices(inputs[2], experts)]
        is_grouped = has_fused_kernels(get_mesh_impl(context.mesh))

        def apply_experts(x: tf.Tensor, gates: tf.Tensor, *others: tf.Tensor) -> tf.Tensor:
            flat = (tf.reshape(y, [-1, y.shape[-1]]) for y in (x, gates))
            apply = self._apply_grouped if is_grouped else self._apply_each
            return tf.reshape(apply(_Operands(*flat, *others)), get_shape_list(x))

        return map_slices(apply_experts, inputs, x.shape, unsharded_dims=[d_model, d_ff])

    def _activate(
        self, hidden: tf.Tensor, operands: _Operands, rows: RowIndices, expert: Any
    ) -> tf.Tensor:
        hidden = tf.nn.relu(hidden)
        if operands.dropout_keys is None:
            return hidden
        keys = rows.gather_rows(tf.reshape(operands.dropout_keys, [-1, 1]))
        coordinates = tf.gather(operands.expert_ids, expert), tf.range(self.d_ff)
        return apply_dropout_mask(hidden, keys, *coordinates, rate=self.dropout_rate)

    def _apply_each(self, operands: _Operands) -> tf.Tensor:
        """The gated sum over this device's experts."""
        tokens, dtype = operands.tokens, operands.tokens.dtype
        total = tf.zeros_like(tokens)
        wi, wo = (tf.unstack(tf.cast(x, dtype)) for x in (operands.wi, operands.wo))
        for expert, gate in enumerate(tf.unstack(operands.gates, axis=1)):
            selection = RowSelection(gate > 0)
            rows = selection.select_bucketed() if dtype == tf.bfloat16 else selection.select_all()
            hidden = dispatch_matmul(rows.gather_rows(tokens), wi[expert], transpose_b=True)
            hidden = self._activate(hidden, operands, rows, expert)
            output = dispatch_matmul(hidden, wo[expert], transpose_b=True)
            output *= tf.cast(rows.gather_rows(gate), dtype)[:, None]
            total = rows.scatter_add_rows(total, output)
        return total

    def _apply_grouped(self, operands: _Operands) -> tf.Tensor:
        """For static shapes, under which `_apply_each` runs every expert on all tokens."""
        groups = RowGroups(operands.gates > 0, _EXPERTS_PER_TOKEN)
        rows, experts = groups.rows, groups.group_index
        hidden = groups.multiply(rows.gather_rows(operands.tokens), operands.wi)
        output = groups.multiply(
            self._activate(hidden, operands, rows, experts[:, None]), operands.wo
        )
        gate = tf.gather_nd(operands.gates, tf.stack([rows.index, experts], 1))
        output *= tf.cast(gate, output.dtype)[:, None]
        return rows.scatter_add_rows(tf.zeros_like(operands.tokens), output)


def _compute_load_balancing_loss(
    context: Context, probs: mtf.Tensor, chosen: mtf.Tensor
) -> mtf.Tensor:
    """The loss of Fedus et al. (2021): 1 a token when a row uses its experts evenly.

    Taking it row by row makes it the same however the batch is split.
    """
    length, experts = context.length_dim, probs.shape[-1]
    segment = get_segment_ids(context.sequence_id)
    chosen = mtf.to_float(chosen)
    if segment is not None:
        is_valid = mtf.to_float(mtf.not_equal(segment, 0))
        probs, chosen = probs * is_valid, chosen * is_valid
    load = mtf.reduce_sum(chosen, reduced_dim=length)
    fractions = load / mtf.maximum(mtf.reduce_sum(load, reduced_dim=experts), 1.0)
    total = mtf.reduce_sum(fractions * mtf.reduce_sum(probs, reduced_dim=length)) * experts.size
    tokens = mtf.reduce_sum(chosen, reduced_dim=experts)
    return total / context.model.loss_denominator(tokens, context.num_microbatches)
