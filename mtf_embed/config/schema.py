"""Every setting of a run. Each field is a gin macro of the same name."""

import copy
import dataclasses
import enum
import functools
import math
import typing
from typing import Annotated, Any, Literal

import pydantic

from mtf_embed.config.clusters import Cluster, parse_clusters
from mtf_embed.errors import UsageError, make_unknown_name_error

MAX_SEQUENCE_LENGTH = 2**20
MAX_VOCABULARY_SIZE = 2**24  # The estimator's TPUs exchange ids as float32, exact up to here.
MIN_TEMPERATURE = 1e-6  # Dividing float32 logits by less would overflow.

_TEXT_ONLY = [
    *("encoder_layers", "loss_on_targets_only", "pack_lines", "skip_long_examples", "vectors_file"),
    *(
        "vocabulary",
        "vocabulary_file",
        "vocabulary_size",
        "byte_fallback",
        "keep_blank_lines",
        "min_count",
    ),
]
SIDES = "encoder", "decoder"
_ATTENTION = [
    *("num_heads", "d_kv", "positions", "relative_buckets", "relative_max_distance"),
    "attention_dropout_rate",
]
_FEED_FORWARD = ["d_ff", "feed_forward_dropout_rate"]
# The built-in layers, and the settings that one of them may override.
LAYER_SETTINGS = {
    "att": _ATTENTION,
    "enc_att": _ATTENTION,
    "local_att": [*_ATTENTION, "local_attention_window_size"],
    "compressed_att": [*_ATTENTION, "compression_factor"],
    "drd": _FEED_FORWARD,
    "gated_gelu": _FEED_FORWARD,
    "moe": [*_FEED_FORWARD, "num_experts", "balancing_loss"],
}
_Name = Annotated[str, pydantic.Field(min_length=1)]


class Task(enum.Enum):
    """What an example is. `data.converters` has a feature converter for each."""

    TEXT = "text"
    SEQ2SEQ = "sequence-to-sequence"
    IMAGE = "image"


def _define_setting(
    default: Any,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    is_fixed: bool = False,
) -> Any:
    """A field with bounds. With `is_fixed`, it can't change once the model has weights."""
    metadata = {"bounds": {"ge": minimum, "le": maximum}, "is_fixed": is_fixed}
    return dataclasses.field(default_factory=lambda: default, metadata=metadata)


def _define_size(default: int) -> Any:
    return _define_setting(default, minimum=1, is_fixed=True)


def _define_rate(default: float | None) -> Any:
    return _define_setting(default, minimum=0, maximum=0.999)


@dataclasses.dataclass(frozen=True)
class Config:
    """See docs/configuration.md for what each setting does."""

    # Layers
    d_model: int = _define_size(256)
    d_ff: int = _define_size(1024)
    num_heads: int = _define_size(4)
    d_kv: int = _define_size(64)
    encoder_layers: list[str | dict] = _define_setting([], is_fixed=True)
    decoder_layers: list[str | dict] = _define_setting(["att", "drd"] * 3, is_fixed=True)
    positions: Literal["rotary", "relative", "learned", "grid"] = _define_setting(
        "rotary", is_fixed=True
    )
    relative_buckets: int = _define_setting(32, minimum=4, is_fixed=True)
    relative_max_distance: int = _define_size(128)
    local_attention_window_size: int = _define_size(128)
    attention_span: int | None = _define_setting(None, minimum=1)
    compression_factor: int = _define_size(4)
    num_experts: int = _define_setting(8, minimum=2, is_fixed=True)
    norm: Literal["rms", "layer"] = _define_setting("rms", is_fixed=True)
    norm_epsilon: float = _define_setting(1e-6, minimum=0, is_fixed=True)
    activation_dtype: Literal["auto", "float32", "bfloat16"] = "auto"

    # Vocabulary
    vocabulary: Literal["words", "whitespace", "sentencepiece", "tokenizers"] = _define_setting(
        "words", is_fixed=True
    )
    vocabulary_file: _Name | None = None
    vocabulary_size: int | None = _define_setting(
        None, minimum=4, maximum=MAX_VOCABULARY_SIZE, is_fixed=True
    )
    min_count: int | None = _define_setting(None, minimum=1, is_fixed=True)
    byte_fallback: bool | None = _define_setting(None, is_fixed=True)
    clusters: list[dict] | None = _define_setting(None, is_fixed=True)
    tie_embeddings: bool = _define_setting(True, is_fixed=True)

    # Data
    pack_lines: bool = _define_setting(False, is_fixed=True)
    skip_long_examples: bool = False
    keep_blank_lines: bool = False
    dataset: _Name | None = None
    dataset_dir: _Name | None = None
    train_split: _Name = "train"
    valid_split: _Name | None = None
    text_feature: str = "text"
    input_feature: str = "input"
    target_feature: str = "target"

    # Pretrained vectors
    vectors_file: _Name | None = None
    vectors_mode: Literal["frozen", "hybrid", "initial"] | None = _define_setting(
        None, is_fixed=True
    )
    vectors_extra_size: int = _define_size(32)
    vectors_size: int | None = _define_setting(None, minimum=1, is_fixed=True)

    # Images
    image_shape: list[int] | None = _define_setting(None, is_fixed=True)
    num_classes: int = _define_setting(0, minimum=0, is_fixed=True)
    image_feature: str = "image"
    label_feature: str = "label"

    # Loss
    dropout_rate: float = _define_rate(0.1)
    attention_dropout_rate: float | None = _define_rate(0.0)
    feed_forward_dropout_rate: float | None = _define_rate(None)
    tail_dropout_rate: float = _define_rate(0.0)
    dropout_start_epoch: float = _define_setting(1.0, minimum=0)
    z_loss: float = _define_setting(0.0, minimum=0)
    label_smoothing: float = _define_rate(0.0)
    balancing_loss: float = _define_setting(0.01, minimum=0)
    loss_on_targets_only: bool = _define_setting(False, is_fixed=True)

    # Training
    sequence_length: int = _define_setting(128, minimum=1, maximum=MAX_SEQUENCE_LENGTH)
    batch_size: int = _define_setting(16, minimum=1)
    steps: int = _define_setting(1000, minimum=0)
    epochs: float | None = _define_setting(None, minimum=0, maximum=10**6)
    early_stopping_validations: int | None = _define_setting(None, minimum=1)
    seed: int = _define_setting(0, minimum=0, maximum=2**31 - 1)
    optimizer: Literal["muon", "adam", "adafactor"] = "muon"
    average_weights: bool = True
    learning_rate: float | None = _define_setting(None, minimum=0)
    table_rate_factor: float | None = _define_setting(None, minimum=0)
    warmup_steps: int = _define_setting(20, minimum=0)
    decay: Literal["rsqrt", "linear", "cosine", "none"] = "rsqrt"
    decay_steps: int = _define_setting(1000, minimum=1)
    weight_decay: float | None = _define_setting(None, minimum=0)
    max_gradient_norm: float | None = _define_setting(1.0, minimum=0)
    validate_every: int = _define_setting(500, minimum=1)
    save_every: int = _define_setting(500, minimum=1)
    keep_checkpoints: int = _define_setting(2, minimum=1)

    # Decoding
    length_penalty: float = _define_setting(0.6, minimum=0)

    # Mesh
    mesh_shape: str | None = None
    layout: str | None = None
    devices: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    engine: Literal["auto", "placement", "xla"] = "auto"
    tokens_per_microbatch_per_replica: int | None = _define_setting(None, minimum=1)
    recompute_layers: bool = False

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            _validate(field.name, getattr(self, field.name))
        encoder, decoder = ([name for name, _ in self.list_layers(side)] for side in SIDES)
        if "enc_att" in encoder:
            raise UsageError("enc_att belongs in decoder_layers, not in encoder_layers.")
        if bool(self.encoder_layers) != ("enc_att" in decoder):
            raise UsageError(
                "An encoder-decoder needs both encoder_layers and an enc_att in decoder_layers."
            )
        self._check_positions()
        if self.dataset is None and (self.dataset_dir or self.valid_split):
            raise UsageError("dataset_dir and valid_split need the dataset setting.")
        if (self.vectors_file is None) != (self.vectors_mode is None):
            raise UsageError("Set vectors_file and vectors_mode together.")
        if self.vectors_file and self.vocabulary not in ("words", "whitespace"):
            raise UsageError("Pretrained vectors need a vocabulary of words, not of pieces.")
        if self.keep_blank_lines and self.task is Task.SEQ2SEQ:
            raise UsageError(
                "keep_blank_lines applies to lines of text, not to inputs and targets."
            )
        self._check_images()

    def _check_images(self) -> None:
        shape = self.image_shape
        if shape is None:
            if self.positions == "grid" or self.num_classes:
                raise UsageError("Grid positions and num_classes need an image_shape.")
            return
        if len(shape) != 3 or min(shape) < 1 or math.prod(shape) != self.sequence_length:
            raise UsageError(
                f"image_shape must be [height, width, channels] with sequence_length as their "
                f"matmul, but they are {shape} and {self.sequence_length}."
            )
        for name in _TEXT_ONLY:
            if getattr(self, name) and getattr(self, name) != getattr(_DEFAULTS, name):
                raise UsageError(f"{name} applies to text, not to a model with an image_shape.")

    def _check_positions(self) -> None:
        if self.positions == "rotary" and self.d_kv % 2:
            raise UsageError(f"Rotary positions need an even d_kv, not {self.d_kv}.")
        if self.relative_max_distance <= self.relative_buckets // 2:
            raise UsageError(
                f"relative_max_distance is {self.relative_max_distance}, but must be above half of "
                f"relative_buckets, {self.relative_buckets}."
            )

    def list_layers(self, side: str) -> list[tuple[str, "Config"]]:
        """Each layer's name and settings, in the "encoder" or the "decoder"."""
        entries = getattr(self, f"{side}_layers")
        return [(x, self) if isinstance(x, str) else self._override_layer(**x) for x in entries]

    def _override_layer(self, layer: str = "", **overrides: Any) -> tuple[str, "Config"]:
        if layer not in LAYER_SETTINGS:
            raise make_unknown_name_error('value of a layer\'s "layer" key,', layer, LAYER_SETTINGS)
        config = copy.copy(self)
        for name, value in overrides.items():
            if name not in LAYER_SETTINGS[layer]:
                raise make_unknown_name_error(f"setting of {layer},", name, LAYER_SETTINGS[layer])
            _validate(name, value)
            object.__setattr__(config, name, value)
        if config.positions not in (self.positions, "rotary", "relative"):
            raise UsageError(
                f"positions = {config.positions!r} applies to a model, not to a layer."
            )
        config._check_positions()
        return layer, config

    @property
    def task(self) -> Task:
        if self.image_shape:
            return Task.IMAGE
        return Task.SEQ2SEQ if self.encoder_layers or self.loss_on_targets_only else Task.TEXT

    @property
    def is_stream(self) -> bool:
        """Whether the examples are concatenated, so that they may be of any length."""
        return self.task is Task.TEXT and not self.pack_lines

    @property
    def has_dropout(self) -> bool:
        """False only if no layer can have any. A custom one is assumed to."""
        layers = [pair for side in SIDES for pair in self.list_layers(side)]
        names = "attention_dropout_rate", "feed_forward_dropout_rate"
        return bool(self.dropout_rate or self.tail_dropout_rate) or any(
            name not in LAYER_SETTINGS or any(getattr(config, x) for x in names)
            for name, config in layers
        )

    @property
    def parsed_clusters(self) -> list[Cluster]:
        return parse_clusters(self.clusters or [], self.token_count, self.d_model)

    @property
    def token_count(self) -> int:
        """How many ids the clusters cover, once they are set."""
        return sum(cluster["token_count"] for cluster in self.clusters or [])

    @property
    def has_frozen_vectors(self) -> bool:
        return self.vectors_mode in ("frozen", "hybrid")

    def require_same_model(self, saved: "Config") -> None:
        """Refuses settings that the weights trained under `saved` would not fit."""
        names = [field.name for field in dataclasses.fields(self) if field.metadata.get("is_fixed")]
        if saved.positions == "learned":
            names.append("sequence_length")
        changes = [
            f"{name} is {getattr(saved, name)!r}, not {getattr(self, name)!r}"
            for name in names
            if getattr(self, name) != getattr(saved, name)
        ]
        if changes:
            raise UsageError(f"The saved model differs from these settings: {'; '.join(changes)}.")


@functools.cache
def _get_validator(name: str) -> pydantic.TypeAdapter:
    field = Config.__dataclass_fields__[name]
    bounded: Any = Annotated[field.type, pydantic.Field(**field.metadata.get("bounds", {}))]
    return pydantic.TypeAdapter(bounded)


def accepts_none(name: str) -> bool:
    return type(None) in typing.get_args(Config.__dataclass_fields__[name].type)


def _validate(name: str, value: Any) -> None:
    try:
        _get_validator(name).validate_python(value, strict=True)
    except pydantic.ValidationError as error:
        raise UsageError(f"{name} is {value!r}. {error.errors()[0]['msg']}.") from None


_DEFAULTS = Config()
