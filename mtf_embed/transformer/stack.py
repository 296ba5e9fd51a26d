"""A stack of layers, chosen by name."""

import functools
from collections.abc import Callable

import gin

from mtf_embed.compat import mtf, tf
from mtf_embed.config.schema import Config
from mtf_embed.errors import UsageError, make_unknown_name_error
from mtf_embed.ops.dropout import dropout
from mtf_embed.ops.recompute import recompute
from mtf_embed.transformer.attention import Attention
from mtf_embed.transformer.attention_patterns import (
    CompressedMemory,
    EncoderMemory,
    Memory,
    WindowMemory,
)
from mtf_embed.transformer.context import Context
from mtf_embed.transformer.feed_forward import FeedForward
from mtf_embed.transformer.layer import Layer
from mtf_embed.transformer.moe import MixtureOfExperts
from mtf_embed.transformer.norms import normalize


def _make_attention(config: Config, memory: Memory) -> Layer:
    rate = config.attention_dropout_rate
    return Attention(
        memory,
        config.num_heads,
        config.d_kv,
        config.positions,
        config.relative_buckets,
        config.relative_max_distance,
        config.dropout_rate if rate is None else rate,
        config.attention_span,
    )


def _get_hidden_dropout_rate(config: Config) -> float:
    rate = config.feed_forward_dropout_rate
    return config.dropout_rate if rate is None else rate


_LAYERS: dict[str, Callable[[Config], Layer]] = {
    "att": lambda c: _make_attention(c, Memory()),
    "enc_att": lambda c: _make_attention(c, EncoderMemory()),
    "local_att": lambda c: _make_attention(c, WindowMemory(c.local_attention_window_size)),
    "compressed_att": lambda c: _make_attention(c, CompressedMemory(c.compression_factor)),
    "drd": lambda c: FeedForward(c.d_ff, False, _get_hidden_dropout_rate(c)),
    "gated_gelu": lambda c: FeedForward(c.d_ff, True, _get_hidden_dropout_rate(c)),
    "moe": lambda c: MixtureOfExperts(
        c.d_ff, c.num_experts, c.balancing_loss, _get_hidden_dropout_rate(c)
    ),
}


def register_layer(name: str, factory: Callable[[Config], Layer]) -> None:
    """Makes `name` usable in `encoder_layers` and `decoder_layers`."""
    if name in _LAYERS:
        raise UsageError(f"There is already a layer named {name!r}.")
    _LAYERS[name] = factory


def _create_layer(name: str, config: Config) -> Layer:
    if name in _LAYERS:
        return _LAYERS[name](config)
    if not name.startswith("@"):
        raise make_unknown_name_error("layer", name, _LAYERS)
    scope, _, selector = name[1:].rpartition("/")
    try:
        layer_class = gin.get_configurable(selector)
    except ValueError as error:
        raise UsageError(f"Unknown layer {name}. Name its module in module_import.") from error
    # The name may come from a model directory, which must not call anything else.
    if not (isinstance(layer_class, type) and issubclass(layer_class, Layer)):
        raise UsageError(f"A layer list has {name}, which is not a subclass of mtf_embed.Layer.")
    with gin.config_scope(scope):
        return layer_class()


class Stack:
    """Each layer reads the normalized residual stream and adds its output to it."""

    def __init__(self, side: str, config: Config) -> None:
        self._config = config
        self.layers = [_create_layer(*pair) for pair in config.list_layers(side)]
        for index, layer in enumerate(self.layers):
            layer.set_name(f"layer_{index:03d}")

    def call(self, context: Context, x: mtf.Tensor) -> mtf.Tensor:
        rate = self._config.dropout_rate
        x = dropout(context, x, rate)
        for layer in self.layers:
            with tf.variable_scope(layer.name):
                branch = functools.partial(self._apply_layer, context, layer)
                is_recomputed = self._config.recompute_layers and context.train
                x += _apply_with_recomputation(context, branch, x) if is_recomputed else branch(x)
        return dropout(context, self._apply_norm(context, "final_norm", x), rate)

    def _apply_layer(self, context: Context, layer: Layer, x: mtf.Tensor) -> mtf.Tensor:
        normalized = self._apply_norm(context, "norm", x)
        with tf.variable_scope(type(layer).__name__):
            y = layer.call(context, normalized)
        if y.shape != x.shape:
            raise UsageError(f"{type(layer).__name__} turned {x.shape} into {y.shape}.")
        return dropout(context, y, self._config.dropout_rate)

    def _apply_norm(self, context: Context, name: str, x: mtf.Tensor) -> mtf.Tensor:
        return normalize(context, name, x, self._config.norm, self._config.norm_epsilon)


def _apply_with_recomputation(
    context: Context, branch: Callable[[mtf.Tensor], mtf.Tensor], x: mtf.Tensor
) -> mtf.Tensor:
    """`branch(x)`, run again for its gradient in place of keeping its activations."""
    losses = context.losses
    assert losses is not None

    def apply_with_losses(x: mtf.Tensor) -> tuple[mtf.Tensor, ...]:
        context.losses = []
        return (branch(x), *context.losses)

    y, *added = recompute(apply_with_losses, x)
    context.losses = losses + added
    return y
