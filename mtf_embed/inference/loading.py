"""Opens a model directory."""

import functools
from typing import Any

from mtf_embed.config import gin_loader
from mtf_embed.config.schema import Task
from mtf_embed.data.pretrained import attach_vectors
from mtf_embed.files import Path
from mtf_embed.inference.image_model import ImageModel
from mtf_embed.inference.stop_strings import find_stops
from mtf_embed.inference.text_model import TextModel
from mtf_embed.runtime.distributed import DistributedOptions
from mtf_embed.runtime.selection import Runtime
from mtf_embed.storage.model_directory import ModelDirectory


def load(
    model_dir: Path,
    gin_file: gin_loader.Names = (),
    gin_param: gin_loader.Names = (),
    *,
    checkpoint: str = "latest",
    tpu: str | None = None,
    program_dir: Path | None = None,
    coordinator_address: str | None = None,
    process_count: int | None = None,
    process_index: int | None = None,
    **values: Any,
) -> TextModel | ImageModel:
    """Restores the "latest" or the "best" weights. Any setting may be given by name."""
    directory = ModelDirectory(model_dir)
    settings = gin_loader.load_settings(
        directory.read_settings(), gin_file, gin_param, **values
    ).for_inference()
    config, checkpoints = settings.config, directory.get_checkpoint_directory(checkpoint)
    distributed = DistributedOptions(coordinator_address, process_count, process_index)
    runtime = Runtime(config, False, tpu, program_dir, distributed)
    vocabulary, pretrained = directory.read_vocabulary(config), None
    if config.has_frozen_vectors:
        pretrained = attach_vectors(config, vocabulary, directory.read_manifest()["vectors"])
    text_vocabulary: Any = vocabulary  # An image has no stop strings.
    find_vectors = pretrained.look_up_vectors if pretrained else None
    engine = runtime.create_engine(
        settings, find_vectors, functools.partial(find_stops, text_vocabulary)
    )
    model_class: Any = ImageModel if config.task is Task.IMAGE else TextModel
    return model_class(engine, vocabulary, checkpoints)
