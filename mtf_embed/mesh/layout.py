"""The mesh's shape and the layout rules: their defaults, and the check that they can work."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

from mtf_embed.config.schema import SIDES, Config
from mtf_embed.errors import UsageError, make_unknown_name_error

_MODEL_DIMENSIONS = ["vocab", "heads", "d_ff", "experts"]
_SHARDED_SETTINGS = {
    **dict.fromkeys(["att", "enc_att", "local_att", "compressed_att"], ("heads", "num_heads")),
    **dict.fromkeys(["drd", "gated_gelu"], ("d_ff", "d_ff")),
    "moe": ("experts", "num_experts"),
}
_SHARDABLE = ["batch", "length", *_MODEL_DIMENSIONS]
_DEFAULT_RULES = {"data": ["batch"], "model": _MODEL_DIMENSIONS} | {d: [d] for d in _SHARDABLE}


@dataclasses.dataclass(frozen=True)
class Layout:
    axes: dict[str, int]  # The size of each mesh axis.
    rules: dict[str, str]  # The mesh axis of each sharded dimension.

    @property
    def device_count(self) -> int:
        return math.prod(self.axes.values())

    def get_shard_count(self, dimension: str) -> int:
        """Into how many shards `dimension` is divided."""
        return self.axes[self.rules[dimension]] if dimension in self.rules else 1

    @property
    def mesh_arguments(self) -> tuple[list[Any], list[Any]]:
        """The shape and rules that a `MeshImpl` takes."""
        return list(self.axes.items()), list(self.rules.items())

    def get_feature_shard_shape(self, shape: Sequence[Any]) -> list[int]:
        return [
            shape[0] // self.get_shard_count("batch"),
            shape[1] // self.get_shard_count("length"),
        ]

    def format_settings(self) -> tuple[str, str]:
        """The values of `mesh_shape` and `layout`."""
        axes = ",".join(f"{name}:{size}" for name, size in self.axes.items())
        rules = ",".join(f"{dimension}:{axis}" for dimension, axis in self.rules.items())
        return axes, rules

    def __str__(self) -> str:
        axes, rules = self.format_settings()
        return f"mesh {axes} with layout {rules}" if rules else "one device"


def choose_layout(config: Config, accelerators: int) -> Layout:
    """The layout that `config` asks for. By default the batch is sharded over the accelerators."""
    if config.mesh_shape is None:
        axes = {"batch": accelerators} if accelerators > 1 else {}
    else:
        axes = {}
        for name, text in _parse_pairs("mesh_shape", config.mesh_shape, "batch:2,model:4").items():
            if not text.isdecimal() or int(text) < 1:
                raise UsageError(f"Mesh axis {name!r} needs a positive size, not {text!r}.")
            axes[name] = int(text)

    if config.layout is None:
        rules = {dim: axis for axis in axes for dim in _DEFAULT_RULES.get(axis, [])}
    else:
        rules = _parse_pairs("layout", config.layout, "batch:batch,vocab:model")
    for dimension, axis in rules.items():
        if dimension not in _SHARDABLE:
            raise make_unknown_name_error("shardable dimension", dimension, _SHARDABLE)
        # One layout may serve several meshes, so the usual axes may be absent.
        if axis not in axes and axis not in _DEFAULT_RULES:
            raise make_unknown_name_error("mesh axis", axis, axes)
    for axis, size in axes.items():
        if size > 1 and axis not in rules.values():
            raise UsageError(
                f"The layout shards nothing over mesh axis {axis!r} (size {size}), so its "
                f"devices would repeat the same work. Add a rule such as batch:{axis} to layout."
            )
    axes = {name: size for name, size in axes.items() if size > 1}
    layout = Layout(axes, {dim: axis for dim, axis in rules.items() if axis in axes})
    _check_sizes(layout, config)
    return layout


def _parse_pairs(setting: str, text: str, example: str) -> dict[str, str]:
    pairs = [[part.strip() for part in item.split(":")] for item in re.split("[,;]", text) if item]
    if any(len(pair) != 2 for pair in pairs) or len(dict(pairs)) != len(pairs):
        raise UsageError(f"{setting} must look like {example!r}, each name once, not {text!r}.")
    return dict(pairs)


def _check_sizes(layout: Layout, config: Config) -> None:
    sizes = {"batch": {config.batch_size}, "length": {config.sequence_length}}
    for name, layer in (pair for side in SIDES for pair in config.list_layers(side)):
        if name in _SHARDED_SETTINGS:
            dimension, setting = _SHARDED_SETTINGS[name]
            sizes.setdefault(dimension, set()).add(getattr(layer, setting))
    for dimension, axis in layout.rules.items():
        for size in [x for x in sizes.get(dimension, ()) if x % layout.axes[axis]]:
            raise UsageError(
                f"Dimension {dimension!r} has size {size}, which mesh axis {axis!r} "
                f"of size {layout.axes[axis]} does not divide."
            )
        for other in {"batch", "length"} - {dimension}:
            if layout.rules.get(other) == axis and dimension in {*sizes, "vocab"}:
                raise UsageError(
                    f"Dimensions {other!r} and {dimension!r} are used "
                    f"together, so they can't both be sharded over mesh axis {axis!r}."
                )
