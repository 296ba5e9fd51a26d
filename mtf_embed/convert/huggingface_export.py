"""Writes a model with T5's architecture as a directory that transformers loads."""

import json
import pathlib

import numpy as np
import safetensors.numpy

from mtf_embed.config.schema import Config
from mtf_embed.convert import t5_names
from mtf_embed.data.tokenizer_json import TokenizerVocabulary
from mtf_embed.errors import UsageError
from mtf_embed.special_tokens import END_ID, PAD_ID
from mtf_embed.storage.checkpoints import read_weights
from mtf_embed.storage.model_directory import ModelDirectory

_TOKENIZER_CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",  # It uses tokenizer.json as it is.
    "pad_token": "<pad>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "model_input_names": ["input_ids", "attention_mask"],
}


def _describe_model(config: Config) -> dict[str, object]:
    """The content of config.json."""
    is_gated = "gated_gelu" in config.decoder_layers
    counts = max(len(config.encoder_layers) // 2, 1), max(len(config.decoder_layers) // 3, 1)
    required = {
        **t5_names.list_layers("gated_gelu" if is_gated else "drd", *counts),
        **{
            "positions": "relative",
            "norm": "rms",
            "attention_span": None,
            "vocabulary": "tokenizers",
        },
    }
    reasons = [
        f"{k} is {getattr(config, k)!r}, not {v!r}"
        for k, v in required.items()
        if getattr(config, k) != v
    ]
    if [cluster.width for cluster in config.parsed_clusters] != [config.d_model]:
        reasons.append(f"clusters is {config.clusters}, not one cluster as wide as d_model")
    if reasons:
        raise UsageError(f"The huggingface format holds only a T5, but {'; '.join(reasons)}.")
    return {t5_name: getattr(config, name) for name, t5_name in t5_names.SETTINGS.items()} | {
        "architectures": ["T5ForConditionalGeneration"],
        "model_type": "t5",
        "num_layers": counts[0],
        "num_decoder_layers": counts[1],
        "feed_forward_proj": "gated-gelu" if is_gated else "relu",
        "tie_word_embeddings": config.tie_embeddings,
        "vocab_size": config.token_count,
        "n_positions": config.sequence_length,
        "pad_token_id": PAD_ID,
        "decoder_start_token_id": PAD_ID,
        "eos_token_id": END_ID,
    }


def write_t5(directory: ModelDirectory, config: Config, checkpoint: str, destination: str) -> None:
    description, vocabulary = _describe_model(config), directory.read_vocabulary(config)
    if not (isinstance(vocabulary, TokenizerVocabulary) and vocabulary.has_t5_ids):
        raise UsageError(
            "The huggingface format needs a tokenizer whose ids start with <pad>, </s> and <unk>."
        )
    weights, tensors = read_weights(directory.get_checkpoint_directory(checkpoint)), {}
    for name, t5_name, scale, head_axis in t5_names.list_weights(config, scales_output=False):
        value = weights.pop(name) / np.float32(scale)
        shape = list(value.shape)
        if head_axis is not None:
            shape[head_axis : head_axis + 2] = [-1]
        tensors[f"{t5_name}.weight"] = value.reshape(shape)
    (path := pathlib.Path(destination)).mkdir(parents=True)
    (path / "model.safetensors").write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
    (path / "config.json").write_text(json.dumps(description, indent=2))
    (path / "tokenizer.json").write_bytes(vocabulary.serialize_for_t5())
    (path / "tokenizer_config.json").write_text(json.dumps(_TOKENIZER_CONFIG, indent=2))
