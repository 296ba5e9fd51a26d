"""Turns gin files and bindings into a `Config`, and back."""

import contextlib
import copy
import dataclasses
import math
import os
import re
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Self

import gin
from gin import config_parser

from mtf_embed.config.gin_extensions import list_shipped_files
from mtf_embed.config.layer_references import Bindings, LayerResolver, register_selectors_if_named
from mtf_embed.config.schema import SIDES, Config, accepts_none
from mtf_embed.errors import UsageError, make_unknown_name_error

Names = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_FIELDS = [field.name for field in dataclasses.fields(Config)]
_MACRO = "gin.macro"
# These describe the machine, a file that the model directory has its own copy of, or `steps`.
_NOT_SAVED = {"mesh_shape", "layout", "devices", "engine", "vocabulary_file", "epochs"}
# None asks for what the data decides, which for a saved model is the saved value.
_RESOLVED_FROM_DATA = "clusters", "byte_fallback", "vectors_size"
_VOCABULARY_KINDS = {".model": "sentencepiece", ".json": "tokenizers"}

_gin_lock = threading.RLock()


@dataclasses.dataclass(frozen=True)
class Settings:
    config: Config
    other_bindings: tuple[str, ...] = ()  # For users' own configurables, such as their layers.
    given_names: frozenset[str] = frozenset()  # Those set by the caller, not by a saved model.
    saved_config: Config | None = None
    _bindings: Bindings = dataclasses.field(default_factory=dict)

    def apply_bindings(self) -> contextlib.AbstractContextManager[Any]:
        """For building layers and graphs, whose configurables read gin."""
        macros = {(name, _MACRO): {"value": getattr(self.config, name)} for name in _FIELDS}
        return _replace_bindings(self._bindings | macros)

    def with_values(self, **values: Any) -> Self:
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **values))

    def for_inference(self) -> Self:
        """Attention does not generalize to distances that training never saw, so it stops there."""
        trained = self.saved_config
        if not trained or trained.encoder_layers or "attention_span" in self.given_names:
            return self
        if self.config.sequence_length <= trained.sequence_length:
            return self
        return self.with_values(attention_span=trained.attention_span or trained.sequence_length)

    def to_gin(self, omitted_names: Collection[str] = _NOT_SAVED) -> str:
        names = [name for name in _FIELDS if name not in omitted_names]
        lines = [f"{name} = {_format_literal(getattr(self.config, name))}" for name in names]
        return "\n".join([*lines, *self.other_bindings, ""])


def _format_literal(value: Any) -> str:
    return "1e999" if value == math.inf else ascii(value)


@contextlib.contextmanager
def _replace_bindings(bindings: Bindings) -> Iterator[Bindings]:
    """Gin holds `bindings` inside the block. It yields those that it held, and restores them."""
    current = gin.config._CONFIG  # Gin has no public way to list or to restore its state.
    with _gin_lock, gin.unlock_config():
        ambient = _copy_bindings(current)
        current.clear()
        current.update(_copy_bindings(bindings))
        try:
            yield ambient
        finally:
            current.clear()
            current.update(ambient)


class _SavedArguments(dict):
    """Notices when gin binds one of them again, even to the same value."""

    is_rebound = False

    def __setitem__(self, name: str, value: Any) -> None:
        self.is_rebound = True
        super().__setitem__(name, value)


def _copy_bindings(bindings: Bindings) -> Bindings:
    return {key: dict(arguments) for key, arguments in bindings.items()}


def load_settings(
    saved: str = "",
    gin_file: Names = (),
    gin_param: Names = (),
    *,
    inherit: bool = False,
    **values: Any,
) -> Settings:
    """Applies `saved`, the files, the bindings and the `values`, in that order.

    A value of None is left out where the setting has no such value.
    With `inherit`, what the caller has already bound in gin applies too, after `saved`. Settings
    that the weights of a `saved` model would not fit are refused. Gin is left as it was.
    """
    with _replace_bindings({}) as ambient, _translate_gin_errors():
        bindings = gin.config._CONFIG
        _parse_saved(saved)
        saved_config = Config(**_collect_bindings(bindings, set())[0])
        bindings.update({key: _SavedArguments(value) for key, value in bindings.items()})
        if inherit:
            bindings.update(_copy_bindings(ambient))
        for name in _to_list(gin_file):
            gin.parse_config_file(_add_extension(name))
        register_selectors_if_named("\n".join(_to_list(gin_param)))
        gin.parse_config(_to_list(gin_param))
        macros, others = _collect_bindings(bindings, set(ambient) if inherit else set())
        bound_names = {k[0] for k, v in bindings.items() if getattr(v, "is_rebound", True)}
        bindings = _copy_bindings(bindings)
    for name in values.keys() - _FIELDS:
        raise make_unknown_name_error("setting", name, _FIELDS)
    keywords = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in values.items()}
    keywords = {k: v for k, v in keywords.items() if v is not None or accepts_none(k)}
    macros |= keywords
    macros |= {x: getattr(saved_config, x) for x in _RESOLVED_FROM_DATA if macros.get(x) is None}
    extension = os.path.splitext(str(macros.get("vocabulary_file")))[1].lower()
    if extension in _VOCABULARY_KINDS and macros.get("vocabulary", "words") == "words":
        macros["vocabulary"] = _VOCABULARY_KINDS[extension]
    config = Config(**macros)
    if saved:
        config.require_same_model(saved_config)
    others = tuple(x for x in others if _is_needed(x, others))
    return Settings(
        config,
        others,
        frozenset(bound_names | keywords.keys()),
        saved_config if saved else None,
        bindings,
    )


def _is_needed(binding: str, bindings: Sequence[str]) -> bool:
    """A macro that only settings refer to is not saved, since their values are."""
    name = binding.partition(" = ")[0]
    return "." in name or any(re.search(rf"%{re.escape(name)}\b", other) for other in bindings)


def _to_list(names: Names) -> list[str]:
    return [str(names)] if isinstance(names, str | os.PathLike) else list(map(str, names))


def _add_extension(name: str) -> str:
    return name if name.endswith(".gin") or os.path.isfile(name) else f"{name}.gin"


@contextlib.contextmanager
def _translate_gin_errors() -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except SyntaxError as error:
        location = f" in {error.filename}, line {error.lineno}" if error.filename else ""
        raise UsageError(
            f"Can't parse the gin setting {(error.text or '').strip()!r}{location}. "
            f"{error.msg.splitlines()[-1].strip().rstrip('.')}. "
            "Strings need quotes, as in activation_dtype='float32'."
        ) from error
    except Exception as error:  # Gin passes on whatever its tokenizer or an import raises.
        if match := re.search(r"No configurable matching (?:reference )?'@?([\w.]+)", str(error)):
            known = [name.rpartition(".")[2] for name, _ in gin.config._REGISTRY.items()]
            hint = "If it is your own, import its module (module_import)."
            raise UsageError(
                f"{make_unknown_name_error('gin name', match[1], known)} {hint}"
            ) from error
        if match := re.match(r"Unable to open file: (.*?)\. Searched", str(error)):
            raise make_unknown_name_error("gin file", match[1], list_shipped_files()) from error
        raise UsageError(f"Bad gin setting: {' '.join(str(error).split())}") from error


def _parse_saved(text: str) -> None:
    """A model directory may come from anyone, so its file may bind values and do nothing else."""
    for statement in config_parser.ConfigParser(text, gin.config.ParserDelegate()):
        if not isinstance(statement, config_parser.BindingStatement):
            raise UsageError("A model directory's config.gin may not import or include anything.")
    gin.parse_config(text)
    for (scope, selector), arguments in gin.config._CONFIG.items():
        if selector == _MACRO and scope in _FIELDS:
            for reference in gin.config.iterate_references(arguments):
                raise UsageError(f"A model directory's config.gin may not call {reference!r}.")


def _collect_bindings(
    bindings: Bindings, inherited: set[Any]
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The values of our settings, and the bindings for users' own configurables."""
    references = {ref.scopes[-1] for ref in gin.config.iterate_references(bindings) if ref.scopes}
    macros, others, resolver = {}, [], LayerResolver(bindings)
    values = {x: y["value"] for (x, selector), y in bindings.items() if selector == _MACRO}
    for name in values.keys() & {f"{side}_layers" for side in SIDES}:
        if isinstance(entries := resolver.expand_macro(values[name]), list):
            values[name] = list(map(resolver.resolve_layer, entries))
    for (scope, selector), arguments in bindings.items():
        if selector == _MACRO and scope in _FIELDS:
            macros[scope] = copy.deepcopy(values[scope])  # Copying resolves references.
        elif selector == _MACRO and scope in references:
            others.append(f"{scope} = {values[scope]!r}")
        elif selector != _MACRO and not selector.startswith(("mtf_embed.", "mesh_tensorflow.")):
            prefix = f"{scope}/{selector}" if scope else selector
            others += [f"{prefix}.{name} = {value!r}" for name, value in arguments.items()]
        elif (scope, selector) not in inherited | resolver.used_keys:
            if selector == _MACRO:
                raise make_unknown_name_error("setting", scope, _FIELDS)
            raise UsageError(
                f"Binding {sorted(arguments)} of {selector} has no effect on this run."
            )
    return macros, tuple(others)
