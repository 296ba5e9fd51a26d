"""Turns a Hugging Face T5, T5 1.1, Flan-T5 or mT5 into a model directory."""

import json
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import huggingface_hub
import ml_dtypes  # noqa: F401  (It lets safetensors give bfloat16 arrays.)
import numpy as np
import safetensors.numpy

from mtf_embed.config import gin_loader
from mtf_embed.config.schema import Config
from mtf_embed.convert import t5_names
from mtf_embed.data.tokenizer_json import TokenizerVocabulary
from mtf_embed.errors import UsageError, get_first_line
from mtf_embed.files import Path
from mtf_embed.storage.model_directory import ModelDirectory

# In the order that transformers prefers. A sharded one has an index beside it.
_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"
_TOKENIZER_FILES = "tokenizer.json", "spiece.model"
_FEED_FORWARD = {(False, "relu"): "drd", (True, "gelu_new"): "gated_gelu"}
_EMBEDDING_NAMES = "shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head"
_MICROBATCH_TOKENS = 2048  # Fine-tuning a small T5 then fits in a laptop's memory.


def import_t5(
    source: Path,
    model_dir: Path,
    gin_file: gin_loader.Names = (),
    gin_param: gin_loader.Names = (),
    **values: Any,
) -> str:
    """`source` is a hub name or a directory. Gin may set whatever the weights leave free."""
    directory = ModelDirectory(model_dir)
    if directory.has_model:
        raise UsageError(f"{directory.path} already holds a model.")
    path = _download(source)
    description, vocabulary = _read_description(path)
    imported = gin_loader.Settings(_make_config(description))
    settings = gin_loader.load_settings(imported.to_gin(), gin_file, gin_param, **values)
    is_scaled = getattr(description, "scale_decoder_outputs", False)  # mT5 never scales.
    try:
        tensors = _read_tensors(path)
        stored = [tensors[f"{x}.weight"] for x in _EMBEDDING_NAMES if f"{x}.weight" in tensors]
        tensors["shared.weight"] = stored[0]
        head = tensors.pop("lm_head.weight", stored[0])
        if not (is_scaled and np.array_equal(head, stored[0])):
            settings, tensors["lm_head.weight"] = settings.with_values(tie_embeddings=False), head
        weights = dict(_convert_weights(tensors, settings.config, is_scaled))
    except (LookupError, OSError, ValueError, safetensors.SafetensorError) as error:
        raise UsageError(f"{source} is not a complete T5 model: {error!r}") from error
    directory.create_model(settings, vocabulary, weights)
    return directory.path


def _find_weight_file(path: pathlib.Path) -> str | None:
    names = (name + suffix for name in _WEIGHT_FILES for suffix in ("", ".index.json"))
    return next((name for name in names if (path / name).exists()), None)


def _download(source: Path) -> pathlib.Path:
    path = pathlib.Path(source)
    for weight_file in () if os.path.isdir(source) else _WEIGHT_FILES:
        patterns = ["*.json", *_TOKENIZER_FILES, weight_file, weight_file.replace(".", "-*.")]
        try:
            path = pathlib.Path(
                huggingface_hub.snapshot_download(str(source), allow_patterns=patterns)
            )
        except (OSError, ValueError) as error:
            raise UsageError(
                f"{source} is neither a directory nor a model on the hub: {get_first_line(error)}"
            ) from error
        if (_find_weight_file(path) or "").startswith(weight_file):
            break
    for names in ["config.json"], _TOKENIZER_FILES:
        if not any((path / name).exists() for name in names):
            raise UsageError(f"{source} has no {' or '.join(names)}.")
    if not _find_weight_file(path):
        raise UsageError(f"{source} has no {' or '.join(_WEIGHT_FILES)}.")
    return path


def _read_description(path: pathlib.Path) -> tuple[Any, TokenizerVocabulary]:
    """Through transformers, which alone knows its defaults and how it adds tokens."""
    import transformers

    try:
        description = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
        if description.model_type not in ("t5", "mt5"):
            raise ValueError(f"Its model_type is {description.model_type}.")
        tokenizer = transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        vocabulary = TokenizerVocabulary(tokenizer.backend_tokenizer.to_str().encode())
        if not vocabulary.has_t5_ids:
            raise ValueError("Its first three tokens are not <pad>, </s> and <unk>.")
    except Exception as error:  # Its parsers raise many classes.
        raise UsageError(f"{path} is not a T5, T5 1.1 or mT5: {get_first_line(error)}") from error
    return description, vocabulary.resize(description.vocab_size)


def _read_tensors(path: pathlib.Path) -> dict[str, np.ndarray]:
    names = [str(_find_weight_file(path))]
    if names[0].endswith(".json"):
        names = sorted(set(json.loads((path / names[0]).read_bytes())["weight_map"].values()))
    tensors: dict[str, np.ndarray] = {}
    for name in names:
        read = safetensors.numpy.load_file if name.endswith(".safetensors") else _read_pytorch_file
        tensors |= read(path / name)
    return tensors


def _read_pytorch_file(path: pathlib.Path) -> dict[str, np.ndarray]:
    try:
        import torch
    except ImportError as error:
        raise UsageError(f"Reading {path} needs PyTorch: pip install torch.") from error
    try:
        tensors = torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # A damaged or unsafe pickle may raise anything.
        raise ValueError(get_first_line(error)) from error
    return {name: tensor.float().numpy() for name, tensor in tensors.items()}


def _make_config(description: Any) -> Config:
    feed_forward = _FEED_FORWARD.get((description.is_gated_act, description.dense_act_fn))
    if not feed_forward:
        raise UsageError(
            f"feed_forward_proj must be relu or gated-gelu, not {description.feed_forward_proj}."
        )
    layers = t5_names.list_layers(
        feed_forward, description.num_layers, description.num_decoder_layers
    )
    values: dict[str, Any] = {
        name: getattr(description, t5_name) for name, t5_name in t5_names.SETTINGS.items()
    }
    return Config(
        **values,
        **layers,
        **t5_names.TRAINING_SETTINGS,
        positions="relative",
        activation_dtype="float32",
        vocabulary="tokenizers",
        clusters=[{"token_count": description.vocab_size}],
        sequence_length=getattr(description, "n_positions", 512),
        learning_rate=0.001,
        tokens_per_microbatch_per_replica=_MICROBATCH_TOKENS,
    )


def _convert_weights(
    tensors: dict[str, np.ndarray], config: Config, is_scaled: bool
) -> Iterator[tuple[str, np.ndarray]]:
    for name, t5_name, scale, head_axis in t5_names.list_weights(config, is_scaled):
        value = np.asarray(tensors[f"{t5_name}.weight"], np.float32)
        shape = list(value.shape)
        if head_axis is not None:
            shape[head_axis : head_axis + 1] = config.num_heads, config.d_kv
        yield name, (value if scale == 1 else value * scale).reshape(shape)
