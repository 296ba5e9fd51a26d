"""The whole model: embeddings, an optional encoder and a decoder."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from mtf_embed.adaptive_softmax.softmax import AdaptiveSoftmax, Loss, is_positive
from mtf_embed.compat import UnevenDimension, mtf, tf
from mtf_embed.config.clusters import INPUT_EMBEDDING, OUTPUT_EMBEDDING, Cluster
from mtf_embed.config.schema import SIDES, Config
from mtf_embed.data.converters import get_converter
from mtf_embed.errors import UsageError
from mtf_embed.ops.reshard import reshard_dimension
from mtf_embed.ops.slicewise import make_indices, map_elementwise
from mtf_embed.special_tokens import UNKNOWN_ID
from mtf_embed.transformer import inputs
from mtf_embed.transformer.attention_patterns import MEMORY_LENGTH
from mtf_embed.transformer.context import Context
from mtf_embed.transformer.soft import HardSample
from mtf_embed.transformer.stack import Stack

# Int32 tensors of [batch, length]. The decoder reads "inputs", "positions" and "segments" and
# predicts "targets". The encoder reads the same three with the prefix "encoder_".
# An image's class is in "labels". Inputs may also be any other kind of `inputs.Tokens`.
Features = Mapping[str, mtf.Tensor]


class Layers:
    """A model's layer objects, which hold settings but belong to no graph."""

    def __init__(self, config: Config, find_vectors: inputs.VectorLookup | None = None) -> None:
        self.config, self.find_vectors = config, find_vectors
        self.stacks = {side: Stack(side, config) for side in SIDES}

    @property
    def supports_dynamic_shapes(self) -> bool:
        layers = [layer for stack in self.stacks.values() for layer in stack.layers]
        return all(getattr(layer, "supports_open_shapes", False) for layer in layers)


@dataclasses.dataclass
class _StackInfo:
    """What layers ask of `context.model`."""

    model_dim: mtf.Dimension
    fully_autoregressive: bool
    scored_tokens: mtf.Tensor | None

    def loss_denominator(self, targets: mtf.Tensor, num_microbatches: int) -> mtf.Tensor:
        """Outside `Transformer.loss`, which knows the whole batch, the number of positions."""
        return self.scored_tokens or targets.size * num_microbatches


class Transformer:
    """The model in one graph. Its `config.clusters` must be set."""

    def __init__(self, layers: Layers, mesh: mtf.Mesh, dtype: mtf.VariableDType) -> None:
        self._layers, self._config = layers, layers.config
        self._mesh, self._dtype = mesh, dtype
        self._model_dim = mtf.Dimension("d_model", self._config.d_model)
        self._scope = tf.get_variable_scope()
        config = self._config
        if config.clusters is None:
            raise UsageError("A model that is built without a corpus needs the clusters setting.")
        self.vocab_dim = UnevenDimension("vocab", config.token_count)
        self.first_output_id = get_converter(config).first_output_id
        # Only a tokenized corpus has an unknown token of its own, which may have any id.
        self.may_block_tail_ids = config.vocabulary in ("whitespace", "tokenizers")
        is_tied = config.tie_embeddings and not config.has_frozen_vectors
        create = functools.partial(AdaptiveSoftmax, mesh, self.vocab_dim, self._model_dim, dtype)
        name = INPUT_EMBEDDING if is_tied else OUTPUT_EMBEDDING
        self.softmax = create(name, config.parsed_clusters, config.tail_dropout_rate)
        self.embedding: AdaptiveSoftmax | None = None
        if config.vectors_mode == "hybrid":
            extra = Cluster(0, self.vocab_dim.size, config.vectors_extra_size)
            self.embedding = create(INPUT_EMBEDDING, [extra])
        elif config.vectors_mode != "frozen":
            self.embedding = (
                self.softmax if is_tied else create(INPUT_EMBEDDING, config.parsed_clusters)
            )

    def _get_targets(self, features: Features) -> mtf.Tensor:
        """A word that only the frozen vectors have can be read, but is predicted as unknown."""
        if not self._config.has_frozen_vectors:
            return features["targets"]
        size = self.vocab_dim.size
        return map_elementwise(lambda x: tf.where_v2(x < size, x, UNKNOWN_ID), features["targets"])

    def loss(self, features: Features, scored_tokens: mtf.Tensor) -> mtf.Tensor:
        """The training loss of `features`, over the `scored_tokens` of the whole batch."""
        return self.compute_loss(features, scored_tokens).total

    def compute_loss(
        self, features: Features, scored_tokens: mtf.Tensor, has_dropout: bool = True
    ) -> Loss:
        """`loss` with its metrics."""
        config, denominator = self._config, mtf.to_float(scored_tokens)
        hidden, context = self.read(
            features, "train", scored_tokens=denominator, has_dropout=has_dropout
        )
        targets = self._get_targets(features)
        weights = mtf.to_float(is_positive(targets)) / denominator
        loss = self.softmax.compute_loss(
            hidden, targets, weights, context, config.z_loss, config.label_smoothing
        )
        return loss._replace(total=sum(context.losses or [], loss.total))

    def target_log_probs(self, features: Features) -> mtf.Tensor:
        hidden, _ = self.read(features, "eval")
        return self.softmax.target_log_probs(hidden, self._get_targets(features))

    def read(self, features: Features, mode: str, **fields: Any) -> tuple[mtf.Tensor, Context]:
        """The decoder's output at every position, and its context."""
        losses: list[mtf.Tensor] | None = []
        if self._config.encoder_layers:
            encoder_mode = "train" if mode == "train" else "eval"
            output, context = self._read(
                "encoder",
                "encoder_",
                features,
                encoder_mode,
                losses=[],
                **{x: fields[x] for x in fields.keys() & {"scored_tokens", "has_dropout"}},
            )
            length, losses = context.length_dim, context.losses
            memory_length = mtf.Dimension(MEMORY_LENGTH, length.size)
            fields["encoder_output"] = reshard_dimension(output, length, memory_length)
            if context.sequence_id is not None:
                fields["encoder_sequence_id"] = reshard_dimension(
                    context.sequence_id, length, memory_length
                )
        return self._read("decoder", "", features, mode, losses=losses, **fields)

    def step(
        self, ids: mtf.Tensor, position: mtf.Tensor, length_dim: mtf.Dimension, **fields: Any
    ) -> tuple[mtf.Tensor, Context]:
        """The decoder's output at one more position."""
        context = self._make_context("decoder", "incremental", length_dim, position, **fields)
        return self._call("decoder", context, ids), context

    def _read(
        self, side: str, prefix: str, features: Features, mode: str, **fields: Any
    ) -> tuple[mtf.Tensor, Context]:
        tokens = features[f"{prefix}inputs"]
        length_dim = inputs.get_token_dims(tokens)[-1]
        index = make_indices(tokens.ids if isinstance(tokens, HardSample) else tokens, length_dim)
        priority = index if side == "decoder" else None
        context = self._make_context(
            side,
            mode,
            length_dim,
            features.get(f"{prefix}positions", index),
            sequence_id=features.get(f"{prefix}segments"),
            subtree_ends=features.get(f"{prefix}subtree_ends"),
            read_priority=priority,
            write_priority=priority,
            is_packed=get_converter(self._config).is_packed,
            dropout_keys=features.get("dropout_keys"),
            **fields,
        )
        return self._call(side, context, tokens, features.get("labels")), context

    def _make_context(
        self, side: str, mode: str, length_dim: mtf.Dimension, position: mtf.Tensor, **fields: Any
    ) -> Context:
        info = _StackInfo(self._model_dim, side == "decoder", fields.pop("scored_tokens", None))
        return Context(info, self._mesh, mode, self._dtype, length_dim, position, **fields)

    def embed(self, ids: mtf.Tensor) -> mtf.Tensor:
        """The decoder's input vectors, without positions."""
        with tf.variable_scope(self._scope), tf.variable_scope("decoder"):
            return self._embed(self._make_context("decoder", "eval", ids.shape[-1], ids), ids)

    def _embed(self, context: Context, tokens: inputs.Tokens) -> mtf.Tensor:
        config = self._config
        parts = [inputs.embed(self.embedding, tokens, context)] if self.embedding else []
        if config.has_frozen_vectors:
            parts.append(inputs.project_vectors(config, self._layers.find_vectors, tokens, context))
        return sum(parts[1:], parts[0])

    def _call(
        self, side: str, context: Context, tokens: inputs.Tokens, labels: mtf.Tensor | None = None
    ) -> mtf.Tensor:
        config = self._config
        with tf.variable_scope(self._scope), tf.variable_scope(side):
            x = inputs.add_positions(config, self._embed(context, tokens), context)
            if config.num_classes:
                x = inputs.add_class_embedding(config, x, labels, context)
            return self._layers.stacks[side].call(context, x)
