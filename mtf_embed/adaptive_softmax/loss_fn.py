"""The loss under upstream's `loss_fn` protocol, whose arguments may be mocks."""

import numbers
from typing import Any

import gin

from mtf_embed.adaptive_softmax.softmax import AdaptiveSoftmax, get_length_dim, is_positive
from mtf_embed.compat import mtf
from mtf_embed.errors import UsageError
from mtf_embed.ops.einsum import einsum
from mtf_embed.ops.lookup import gather_by_id
from mtf_embed.ops.reshard import count_preceding
from mtf_embed.ops.slicewise import make_indices
from mtf_embed.special_tokens import END_ID


def _get_numeric_attribute(owner: Any, name: str) -> float:
    """A numeric attribute, or 0 if `owner` is a mock that never had it set."""
    value = getattr(owner, name, 0.0)
    return float(value) if isinstance(value, numbers.Real) else 0.0


@gin.configurable(module=__package__)
def adaptive_softmax_loss_fn(
    decoder: Any,
    context: Any,
    logits: mtf.Tensor,
    targets: mtf.Tensor,
    output_vocab_dim: mtf.Dimension | None,
) -> mtf.Tensor:
    """The loss of a model that uses `AdaptiveSoftmaxVocabEmbedding`, in float32.

    `logits` is whatever `hidden_to_logits` returned. Targets of 0 or less are not scored.
    `decoder` gives `z_loss`, `label_smoothing`, `loss_on_targets_only` and `loss_denominator`.
    """
    weights = mtf.to_float(is_positive(targets))
    if _get_numeric_attribute(decoder, "loss_on_targets_only"):
        # Inputs and targets alternate, and each ends with an end token.
        ends = count_preceding(mtf.equal(targets, END_ID), get_length_dim(targets))
        weights *= mtf.to_float(ends % 2)
    denominator = decoder.loss_denominator(targets, context.num_microbatches)
    weights /= mtf.to_float(denominator) if isinstance(denominator, mtf.Tensor) else denominator
    smoothing = _get_numeric_attribute(decoder, "label_smoothing")

    embedding = context.shared_params.get("embedding")
    if not isinstance(embedding, AdaptiveSoftmax):
        embedding = None
    if embedding and embedding.output_dim in logits.shape.dims:
        z_loss = _get_numeric_attribute(decoder, "z_loss")
        return embedding.compute_loss(logits, targets, weights, context, z_loss, smoothing).total
    if getattr(decoder, "shared_embedding_and_softmax_weights", True) is False:
        raise UsageError(
            "The adaptive softmax ties input and output: set "
            "shared_embedding_and_softmax_weights = True."
        )
    if not embedding and output_vocab_dim not in logits.shape.dims:
        raise UsageError('context.shared_params["embedding"] must hold the adaptive softmax.')
    log_probs = mtf.to_float(logits)
    scores = gather_by_id(log_probs, targets)
    if smoothing:
        (vocab_dim,) = logits.shape - targets.shape
        size = embedding.clusters[-1].stop if embedding else vocab_dim.size
        is_valid = mtf.to_float(mtf.less(make_indices(logits, vocab_dim), size))
        mean = einsum(log_probs, is_valid, targets.shape) / size
        scores = scores * (1 - smoothing) + mean * smoothing
    return -mtf.reduce_sum(scores * weights)
