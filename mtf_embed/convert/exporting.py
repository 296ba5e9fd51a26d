"""Exports a model directory in one of several formats."""

import os
from typing import Any

from mtf_embed import files
from mtf_embed.config import gin_loader
from mtf_embed.errors import UsageError, make_unknown_name_error
from mtf_embed.files import Path
from mtf_embed.storage.model_directory import ModelDirectory

FORMATS = "saved_model", "huggingface", "word2vec"


def export(
    model_dir: Path,
    export_dir: Path,
    gin_file: gin_loader.Names = (),
    gin_param: gin_loader.Names = (),
    *,
    export_format: str = "saved_model",
    checkpoint: str = "latest",
    beam_size: int = 1,
    **values: Any,
) -> str:
    """Writes a new or empty `export_dir`, which appears only once it is complete."""
    directory, destination = ModelDirectory(model_dir), os.fspath(export_dir).rstrip("/")
    if export_format not in FORMATS:
        raise make_unknown_name_error("export_format", export_format, FORMATS)
    if beam_size != 1 and export_format != "saved_model":
        raise UsageError(f"beam_size applies to a saved_model, not to {export_format}.")
    if not destination:
        raise UsageError("export_dir is empty.")
    if files.list_directory(destination) or os.path.isfile(destination):
        raise UsageError(f"{destination} is not empty. Choose another export_dir.")
    settings = gin_loader.load_settings(
        directory.read_settings(), gin_file, gin_param, **values
    ).for_inference()
    with files.create_directory_atomically(destination) as partial:
        if export_format == "saved_model":
            from mtf_embed.convert.saved_model import write_saved_model

            write_saved_model(directory, settings, checkpoint, partial, beam_size)
        elif export_format == "huggingface":
            from mtf_embed.convert.huggingface_export import write_t5

            write_t5(directory, settings.config, checkpoint, partial)
        else:
            from mtf_embed.convert.word_vectors import write_word2vec
            from mtf_embed.inference.loading import load

            values = {"activation_dtype": "float32"} | values
            write_word2vec(
                load(model_dir, gin_file, gin_param, checkpoint=checkpoint, **values), partial
            )
    return destination
