"""Turns a run of upstream's estimator with gin/t5/layers.gin into a model directory."""

import os
import re
from typing import Any, NamedTuple

import numpy as np
from gin import config_parser

from mtf_embed import files
from mtf_embed.compat import tf
from mtf_embed.config import gin_loader
from mtf_embed.config.clusters import INPUT_EMBEDDING, list_table_names
from mtf_embed.config.schema import Config
from mtf_embed.convert.t5_names import TRAINING_SETTINGS
from mtf_embed.data.pieces import PieceVocabulary
from mtf_embed.errors import UsageError
from mtf_embed.files import Path
from mtf_embed.steps.weights import get_weight_shapes
from mtf_embed.storage.model_directory import ModelDirectory
from mtf_embed.storage.variables import SLOT_MARK
from mtf_embed.transformer.model import Layers

# The bindings in an operative config that give each of our settings.
_SOURCES = {
    "d_model": ["Unitransformer.d_model"],
    "d_ff": ["FeedForward.d_ff", "MixtureOfExperts.d_ff"],
    "num_experts": ["MixtureOfExperts.num_experts"],
    "local_attention_window_size": ["WindowMemory.size"],
    "compression_factor": ["CompressedMemory.factor"],
    "norm_epsilon": ["sublayer_rms_norm.epsilon"],
    **{
        name: [f"Attention.{name}"]
        for name in ["num_heads", "d_kv", "positions", "relative_buckets", "relative_max_distance"]
    },
}
_STANDARD_SUBLAYERS = ["rms_norm", "call_layer", "dropout", "residual"]


class _Macro(NamedTuple):
    name: str


class _NameDelegate(config_parser.ParserDelegate):
    """Leaves references as their names, since upstream's modules may not import here."""

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> str:
        return scoped_configurable_name

    def macro(self, macro_name: str) -> _Macro:
        return _Macro(macro_name)


class _OperativeConfig:
    def __init__(self, text: str) -> None:
        statements = config_parser.ConfigParser(text, _NameDelegate())
        bindings = [x for x in statements if isinstance(x, config_parser.BindingStatement)]
        self._macros = {x.selector: x.value for x in bindings if not x.arg_name}
        self._bindings = [x for x in bindings if x.arg_name]

    def _resolve_macro(self, value: Any) -> Any:
        return self._resolve_macro(self._macros[value.name]) if isinstance(value, _Macro) else value

    def get(self, *names: str, scope: str | None = None) -> Any:
        """The one value that the `names` have in `scope`, or in all scopes; None if unbound."""
        values = [
            self._resolve_macro(x.value)
            for x in self._bindings
            if f"{x.selector.rpartition('.')[2]}.{x.arg_name}" in names and scope in (None, x.scope)
        ]
        if any(value != values[0] for value in values):
            raise UsageError(f"{names[0]} has several values, but a model directory has one.")
        return values[0] if values else None

    def list_layers(self, scope: str) -> list[Any]:
        block = self.get("make_layer_stack.layers", scope=scope)
        if not all(
            re.fullmatch(r"\w+/[\w.]*(Attention|FeedForward|Experts)", str(x)) for x in block
        ):
            raise UsageError(f"Only the layers of t5/layers.gin can be imported, not {block}.")
        count = self.get("make_layer_stack.num_layers", scope=scope)
        return [reference.partition("/")[0] for reference in block] * count

    def to_config(self, weights: dict[str, np.ndarray]) -> Config:
        is_seq2seq = "encoder/final_norm" in weights
        kind = "bitransformer" if is_seq2seq else self.get("run.model_type") or "lm"
        sublayers = [
            x.rpartition("sublayer_")[2] for x in self.get("LayerStack.sublayers_per_layer")
        ]
        if sublayers != _STANDARD_SUBLAYERS or self.get("Unitransformer.input_full_attention"):
            raise UsageError("Other sublayers and input_full_attention can't be imported.")
        values = {field: self.get(*names) for field, names in _SOURCES.items()}
        lengths = self.get("run.sequence_length") or 512
        lengths = list(lengths.values()) if isinstance(lengths, dict) else [lengths]
        return Config(
            **{field: value for field, value in values.items() if value is not None},
            **TRAINING_SETTINGS,
            encoder_layers=self.list_layers("encoder") if is_seq2seq else [],
            decoder_layers=self.list_layers("decoder" if is_seq2seq else ""),
            vocabulary="sentencepiece",
            clusters=_infer_clusters(weights),
            pack_lines=kind == "lm",
            loss_on_targets_only=kind == "delimited_lm",
            sequence_length=sum(lengths) if kind == "delimited_lm" else max(lengths),
        )


def _infer_clusters(weights: dict[str, np.ndarray]) -> list[dict[str, int]]:
    shapes: list[tuple[int, ...]] = []
    (d_model,) = weights["decoder/final_norm"].shape

    def find_next_table() -> str | None:
        widths = [width for _, width in shapes]
        names = (list_table_names(INPUT_EMBEDDING, [*widths, x], d_model)[-1] for x in (d_model, 0))
        return next((x.rows for x in names if x.rows in weights), None)

    while name := find_next_table():
        shapes.append(weights[name].shape)
    return [
        {"token_count": rows - (0 if index else len(shapes) - 1), "embedding_size": width}
        for index, (rows, width) in enumerate(shapes)
    ]


def _read_weights(checkpoint: str) -> dict[str, np.ndarray]:
    reader = tf.train.load_checkpoint(checkpoint)
    names = [x for x in reader.get_variable_to_shape_map() if SLOT_MARK not in x and "/" in x]
    layer = re.compile(r"block_\d+/layer_\d+")
    weights = {}
    for name in names:
        side, _, rest = name.partition("/")
        scopes = sorted({m[0] for x in names if x.startswith(side) and (m := layer.search(x))})
        rest = layer.sub(lambda match, scopes=scopes: f"layer_{scopes.index(match[0]):03d}", rest)  # type: ignore[misc]
        rest = re.sub("^rms_norm/scale", "final_norm", rest).replace("rms_norm/scale", "norm")
        side = "decoder" if side == "transformer" else side
        name_here = rest if rest.startswith(INPUT_EMBEDDING) else f"{side}/{rest}"
        if name_here in weights:
            raise UsageError("Only a Bitransformer with shared_embedding can be imported.")
        weights[name_here] = reader.get_tensor(name).astype(np.float32)
    return weights


def import_estimator(
    source: Path,
    model_dir: Path,
    vocabulary_file: Path,
    gin_file: gin_loader.Names = (),
    gin_param: gin_loader.Names = (),
    **values: Any,
) -> str:
    """Takes the newest checkpoint in `source`, and the SentencePiece model that it was run with."""
    checkpoint = tf.train.latest_checkpoint(os.fspath(source))
    if checkpoint is None:
        raise UsageError(f"{source} has no estimator checkpoint.")
    text = files.read_bytes(os.path.join(source, "operative_config.gin")).decode()
    weights = _read_weights(checkpoint)
    config = _OperativeConfig(text).to_config(weights)
    settings = gin_loader.load_settings(
        gin_loader.Settings(config).to_gin(), gin_file, gin_param, **values
    )
    expected = get_weight_shapes(Layers(settings.config))
    if mismatches := set(expected.items()) ^ {(name, x.shape) for name, x in weights.items()}:
        raise UsageError(f"{source} is not a model of t5/layers.gin: see {min(mismatches)[0]}.")
    vocabulary = PieceVocabulary.read(vocabulary_file).add_t5_sentinels(config.token_count)
    directory = ModelDirectory(model_dir)
    directory.create_model(settings, vocabulary, weights)
    return directory.path
