"""What a stack reads: its tokens' vectors, with their positions and an image's class."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from mtf_embed.adaptive_softmax.softmax import AdaptiveSoftmax
from mtf_embed.compat import mtf, tf
from mtf_embed.config.schema import Config
from mtf_embed.errors import UsageError
from mtf_embed.ops.base import get_mesh_impl
from mtf_embed.ops.kernel_calls import call_host
from mtf_embed.ops.lookup import lookup
from mtf_embed.ops.slicewise import map_elementwise, map_slices
from mtf_embed.ops.variables import create_normal_weight
from mtf_embed.special_tokens import FIRST_ORDINARY_ID
from mtf_embed.transformer.context import Context
from mtf_embed.transformer.layer import apply_dense
from mtf_embed.transformer.soft import HardSample

# Ids, distributions over the vocabulary, or samples from such distributions.
Tokens: TypeAlias = mtf.Tensor | HardSample
# Maps ids to their frozen vectors, each followed by a flag for each reserved id.
VectorLookup = Callable[[np.ndarray], np.ndarray]


def get_token_dims(tokens: Tokens) -> list[mtf.Dimension]:
    x = tokens.ids if isinstance(tokens, HardSample) else tokens
    return [dim for dim in x.shape if dim.name != "vocab"]


def embed(embedding: AdaptiveSoftmax, tokens: Tokens, context: Context) -> mtf.Tensor:
    if isinstance(tokens, HardSample):
        return tokens.embed(embedding)
    if tokens.dtype.is_floating:
        return embedding.probs_to_embedding(tokens, context)
    return embedding.ids_to_embedding(tokens, context)


def project_vectors(
    config: Config, find_vectors: VectorLookup | None, ids: Tokens, context: Context
) -> mtf.Tensor:
    """The host looks frozen vectors up for each batch, so they are in no graph or checkpoint."""
    if isinstance(ids, HardSample) or ids.dtype.is_floating:
        raise UsageError("A model with frozen vectors reads ids only, not distributions.")
    assert config.vectors_size
    width = mtf.Dimension("vector", config.vectors_size + FIRST_ORDINARY_ID)

    def look_up(ids: tf.Tensor) -> tf.Tensor:
        spec = tf.TensorSpec([*ids.shape, width.size], tf.float32)
        impl, function = get_mesh_impl(context.mesh), find_vectors or _refuse_lookup
        return tf.cast(
            call_host(impl, "find_vectors", function, [ids], spec), context.activation_dtype
        )

    vectors = map_slices(look_up, [ids], [*ids.shape, width], context.activation_dtype)
    return apply_dense(context, "vectors", vectors, [context.model.model_dim], [width])


def _refuse_lookup(ids: np.ndarray) -> np.ndarray:
    raise UsageError("This model needs its frozen vectors: give `Layers` a `find_vectors`.")


def add_positions(config: Config, x: mtf.Tensor, context: Context) -> mtf.Tensor:
    """The other kinds of positions act inside attention."""
    if config.positions == "learned":
        return x + _look_up_learned(context, "positions", config.sequence_length, context.position)
    if config.positions == "grid":
        assert config.image_shape
        height, width = config.image_shape[0], math.prod(config.image_shape[1:])
        row = map_elementwise(lambda position: position // width, context.position)
        column = map_elementwise(lambda position: position % width, context.position)
        x += _look_up_learned(context, "rows", height, row) + _look_up_learned(
            context, "columns", width, column
        )
    return x


def add_class_embedding(
    config: Config, x: mtf.Tensor, labels: mtf.Tensor | None, context: Context
) -> mtf.Tensor:
    """Every position gets the class, since a window would soon lose sight of a first token."""
    if context.mode == "incremental":
        return x + context.get_constant_state()
    assert labels is not None
    if context.mode == "first_part":
        labels = map_slices(lambda labels: labels[:, 0], [labels], labels.shape[:1])
    vectors = _look_up_learned(context, "classes", config.num_classes, labels)
    if context.mode == "first_part":
        context.record_constant_state(vectors)
    return x + vectors


def _look_up_learned(context: Context, name: str, count: int, index: mtf.Tensor) -> mtf.Tensor:
    dims = [mtf.Dimension(name, count), context.model.model_dim]
    table = create_normal_weight(context.mesh, name, dims, context.variable_dtype, 1.0)
    return lookup(table, index, context.activation_dtype)
