"""Places trained models, with their weights, in a user's own Mesh TensorFlow graph."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from mtf_embed.compat import mtf, tf
from mtf_embed.config import gin_loader
from mtf_embed.data.pretrained import attach_vectors
from mtf_embed.data.vocabulary import Vocabulary
from mtf_embed.errors import UsageError
from mtf_embed.files import Path
from mtf_embed.storage.checkpoints import read_weights
from mtf_embed.storage.model_directory import ModelDirectory
from mtf_embed.transformer.model import Layers, Transformer


class TrainedTransformer(Transformer):
    """The initializers of its variables give the checkpoint's weights."""

    def __init__(
        self,
        layers: Layers,
        mesh: mtf.Mesh,
        dtype: mtf.VariableDType,
        vocabulary: Vocabulary,
        weights: dict[str, np.ndarray],
    ) -> None:
        def get_variable(getter: Any, name: str, **options: Any) -> Any:
            value = weights[name.removeprefix(f"{scope.name}/")]

            def initialize(shape: Any, dtype: tf.DType, **_: Any) -> tf.Tensor:
                # Constants would count toward a graph's limit of 2 GB.
                loaded = tf.numpy_function(value.copy, [], tf.float32)
                return tf.cast(tf.ensure_shape(loaded, shape), dtype)

            return getter(name, **options | {"initializer": initialize})

        self.config, self.vocabulary = layers.config, vocabulary
        with tf.variable_scope(None, "model", custom_getter=get_variable) as scope:
            super().__init__(layers, mesh, dtype)


def load_transformers(
    mesh: mtf.Mesh,
    model_dirs: Sequence[Path],
    variable_dtype: mtf.VariableDType | None = None,
    checkpoint: str = "latest",
    **values: Any,
) -> list[TrainedTransformer]:
    """A `Transformer` for each directory. To be chained, they must have one vocabulary.

    Their variables are in the scopes "model", "model_1" and so on. `values` override settings.
    """
    if isinstance(model_dirs, str | os.PathLike):
        raise UsageError(f"model_dirs must be a list of paths, not {model_dirs!r}.")
    directories = list(map(ModelDirectory, model_dirs))
    all_settings = [gin_loader.load_settings(x.read_settings(), **values) for x in directories]
    pairs = list(zip(directories, all_settings, strict=True))
    if len({(x.read_manifest()["vocabulary"], y.config.vocabulary) for x, y in pairs}) > 1:
        raise UsageError(
            f"The models in {', '.join(x.path for x in directories)} have different vocabularies. "
            "Train them with the same vocabulary_file."
        )
    models = []
    for directory, settings in pairs:
        config, pretrained = settings.config, None
        vocabulary = directory.read_vocabulary(config)
        if config.has_frozen_vectors:
            pretrained = attach_vectors(config, vocabulary, directory.read_manifest()["vectors"])
        with settings.apply_bindings():
            layers = Layers(config, pretrained.look_up_vectors if pretrained else None)
        weights = read_weights(directory.get_checkpoint_directory(checkpoint))
        models.append(
            TrainedTransformer(
                layers, mesh, variable_dtype or mtf.VariableDType(), vocabulary, weights
            )
        )
    return models
