"""The gin selectors of the built-in layers, and their translation into entries of a layer list.

Upstream's models call the selectors. Our own read their bindings, which needs no TensorFlow.
"""

import functools
import importlib
from typing import Any

import gin

from mtf_embed.errors import UsageError

Bindings = dict[tuple[str, str], dict[str, Any]]

_ATTENTION = ["num_heads", "d_kv", "positions", "relative_buckets", "relative_max_distance"]
_FEED_FORWARD = {"d_ff": "d_ff", "dropout_rate": "feed_forward_dropout_rate"}
# Each class's module, and the setting that each of its parameters stands for.
_CLASSES: dict[str, tuple[str, dict[str, str]]] = {
    "Attention": (
        "attention",
        {x: x for x in [*_ATTENTION, "memory"]} | {"dropout_rate": "attention_dropout_rate"},
    ),
    "FeedForward": ("feed_forward", _FEED_FORWARD | {"gated": "gated"}),
    "MixtureOfExperts": ("moe", _FEED_FORWARD | {x: x for x in ("num_experts", "balancing_loss")}),
    "EncoderMemory": ("attention_patterns", {}),
    "WindowMemory": ("attention_patterns", {"size": "local_attention_window_size"}),
    "CompressedMemory": ("attention_patterns", {"factor": "compression_factor"}),
}
_MEMORIES = {
    "enc_att": "mtf_embed.EncoderMemory",
    "local_att": "mtf_embed.WindowMemory",
    "compressed_att": "mtf_embed.CompressedMemory",
}


@functools.cache
def register_selectors() -> None:
    """Called on first use, since `Attention` could be the short name of a user's own class."""
    for name, (module, parameters) in _CLASSES.items():
        gin.register(name, "mtf_embed", allowlist=[*parameters])(_make_constructor(module, name))


def _make_constructor(module: str, name: str) -> Any:
    def construct(**arguments: Any) -> Any:
        return getattr(importlib.import_module(f"mtf_embed.transformer.{module}"), name)(
            **arguments
        )

    return construct


def register_selectors_if_named(text: str) -> None:
    if any(f"mtf_embed.{name}" in text for name in _CLASSES):
        register_selectors()


class LayerResolver:
    """Resolves references under gin's scope rules, and records the bindings that they use."""

    def __init__(self, bindings: Bindings) -> None:
        self._bindings = bindings
        self.used_keys: set[tuple[str, str]] = set()

    def expand_macro(self, value: Any) -> Any:
        while _is_reference(value) and value.configurable.selector == "gin.macro":
            value = self._bindings["/".join(value.scopes), "gin.macro"]["value"]
        return value

    def _read_settings(self, selector: str, scopes: list[str]) -> dict[str, Any]:
        _, setting_names = _CLASSES[selector.removeprefix("mtf_embed.")]
        settings = {}
        for key in (("/".join(scopes[:count]), selector) for count in range(len(scopes) + 1)):
            self.used_keys.add(key)
            for name, value in self._bindings.get(key, {}).items():
                settings[setting_names[name]] = self.expand_macro(value)
        return settings

    def resolve_layer(self, entry: Any) -> Any:
        """A name, a dict of overrides, or "@scope/selector" for a user's own class."""
        if not _is_reference(entry := self.expand_macro(entry)):
            return entry
        selector, scopes = entry.configurable.selector, entry.scopes
        if not selector.startswith("mtf_embed."):
            return "@" + "/".join([*scopes, selector])
        if selector in _MEMORIES.values() or selector.removeprefix("mtf_embed.") not in _CLASSES:
            raise UsageError(f"A layer list has {entry!r}, which is not a layer.")
        settings, name = self._read_settings(selector, scopes), "moe"
        if selector == "mtf_embed.FeedForward":
            name = "gated_gelu" if settings.pop("gated", "gated_gelu" in scopes) else "drd"
        elif selector == "mtf_embed.Attention":
            name = next((scope for scope in reversed(scopes) if scope in _MEMORIES), "att")
            if "memory" in settings:
                name, scopes = _identify_memory(settings.pop("memory"), scopes)
            settings |= self._read_settings(_MEMORIES[name], scopes) if name in _MEMORIES else {}
        return {"layer": name, **settings} if settings else name


def _identify_memory(memory: Any, scopes: list[str]) -> tuple[str, list[str]]:
    for name, selector in _MEMORIES.items():
        if _is_reference(memory) and memory.configurable.selector == selector:
            return name, memory.scopes or scopes
    raise UsageError(f"Attention.memory is {memory!r}, not one of {[*_MEMORIES.values()]}.")


def _is_reference(value: Any) -> bool:
    return isinstance(value, gin.config.ConfigurableReference)
