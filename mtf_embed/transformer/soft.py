"""Feeds one model's output to another without losing the gradient."""

from collections.abc import Sequence
from typing import NamedTuple

from mtf_embed.adaptive_softmax.softmax import AdaptiveSoftmax
from mtf_embed.compat import mtf, tf
from mtf_embed.errors import UsageError
from mtf_embed.ops.base import MeshOperation, Slices
from mtf_embed.ops.prng import hash_coordinates, keys_to_uniform
from mtf_embed.ops.reshard import get_replicated_dim, reshard_dimension
from mtf_embed.ops.slicewise import make_indices, map_elementwise, map_slices_to_outputs, transpose


class _StraightThrough(MeshOperation):
    """Its first input, with the gradient going to both. The second's value is never computed."""

    def forward(self, impl: mtf.MeshImpl, *inputs: Slices) -> Sequence[Slices]:
        return inputs[:1]

    def backward(self, impl: mtf.MeshImpl, *gradients: Slices | None) -> Sequence[Slices]:
        return gradients * 2


class HardSample(NamedTuple):
    """Sampled `ids`, and the distributions that receive their gradient. A model reads it as ids."""

    ids: mtf.Tensor
    probs: mtf.Tensor

    def embed(self, embedding: AdaptiveSoftmax) -> mtf.Tensor:
        hard = embedding.ids_to_embedding(self.ids)
        soft = transpose(embedding.stop_gradient().probs_to_embedding(self.probs), hard.shape.dims)
        return _StraightThrough([hard, soft], [(hard.shape, hard.dtype)], "straight").outputs[0]


def gumbel_softmax(logits: mtf.Tensor, seed: mtf.Tensor, temperature: float = 1.0) -> HardSample:
    """Samples along the last dimension (Jang et al. 2017). Its `probs` are the soft sample.

    The noise depends on the int32 scalar `seed` and each logit's coordinates, not on the mesh.
    """
    if not temperature > 0:
        raise UsageError(f"temperature must be above 0, not {temperature}.")
    *dims, vocab_dim = logits.shape
    logits = reshard_dimension(mtf.to_float(logits), vocab_dim, get_replicated_dim(vocab_dim))
    coordinates = [make_indices(logits, dim) for dim in logits.shape]
    keys = map_elementwise(
        lambda seed, *index: hash_coordinates(seed, *index, 0), seed, *coordinates
    )

    def sample(logits: tf.Tensor, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        noisy = logits - tf.log(-tf.log(keys_to_uniform(keys)))
        return tf.argmax(noisy, -1, output_type=tf.int32), tf.nn.softmax(noisy / temperature)

    outputs = [(dims, tf.int32), (logits.shape, tf.float32)]
    ids, probs = map_slices_to_outputs(sample, [logits, keys], outputs)
    return HardSample(ids, reshard_dimension(probs, get_replicated_dim(vocab_dim), vocab_dim))


def segments_from_lengths(lengths: mtf.Tensor, length_dim: mtf.Dimension) -> mtf.Tensor:
    """The "segments" feature for one example in each row: 1 before its length, then 0."""
    position = mtf.range(lengths.mesh, length_dim, tf.int32)
    return map_elementwise(lambda count, index: tf.cast(index < count, tf.int32), lengths, position)
