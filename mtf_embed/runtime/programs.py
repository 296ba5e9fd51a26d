"""Lowered programs, and the directory in which `compile` keeps them.

A program can call any native function that XLA has registered, so it is code, and never goes into
a model directory.
"""

import dataclasses
import gzip
import json
import os
import zlib
from collections.abc import Iterable
from typing import Any

import mtf_embed
from mtf_embed import files
from mtf_embed.errors import UsageError, get_first_line
from mtf_embed.files import Path
from mtf_embed.runtime.engine import ModelSpec
from mtf_embed.steps.signatures import Step, TrainStep
from mtf_embed.storage.variables import VariableSpec

_SUFFIX = ".program.gz"
# No program depends on these, or it does through the resolved layout and activation type.
_RUN_TIME_SETTINGS = {
    *("steps", "epochs", "early_stopping_validations", "dropout_start_epoch"),
    *("learning_rate", "warmup_steps", "decay", "decay_steps"),
    *("validate_every", "save_every", "keep_checkpoints", "skip_long_examples", "keep_blank_lines"),
    *("vocabulary_size", "min_count", "byte_fallback"),
    *("dataset", "dataset_dir", "train_split", "valid_split", "vocabulary_file", "vectors_file"),
    *("text_feature", "input_feature", "target_feature", "image_feature", "label_feature"),
    *("engine", "devices", "mesh_shape", "layout", "activation_dtype"),
}


@dataclasses.dataclass(frozen=True)
class LoweredProgram:
    """One device's StableHLO. Its results are the `outputs`, then the `updated_variables`."""

    stablehlo: str
    outputs: dict[str, tuple[str, list[int]]]  # Each one's type and shape.
    updated_variables: list[str]
    variables: dict[str, VariableSpec]
    layers_accept_any_shape: bool


def _describe_model(model: ModelSpec, step: Step) -> dict[str, Any]:
    settings = dataclasses.asdict(model.settings.config)
    if not isinstance(step, TrainStep):
        del settings["seed"]
    return {name: value for name, value in settings.items() if name not in _RUN_TIME_SETTINGS} | {
        "the version of mtf_embed": mtf_embed.__version__,
        "the mesh": str(model.layout),
        "activation_dtype": model.activation_dtype,
        "the other gin bindings": sorted(model.settings.other_bindings),
    }


def _get_file_name(model: ModelSpec, step: Step) -> str:
    return f"{step}_{model.weight_dtype}{_SUFFIX}"


def write_program(directory: Path, model: ModelSpec, step: Step, program: LoweredProgram) -> None:
    content = json.dumps(
        {"model": _describe_model(model, step), "program": dataclasses.asdict(program)}
    )
    path = os.path.join(directory, _get_file_name(model, step))
    files.write_bytes(path, gzip.compress(content.encode(), mtime=0))


def delete_programs_except(directory: Path, kept: Iterable[tuple[ModelSpec, Step]]) -> None:
    kept_names = {_get_file_name(*pair) for pair in kept}
    for name in files.list_directory(directory):
        if name.endswith(_SUFFIX) and name not in kept_names:
            files.remove(os.path.join(directory, name))


def has_program(directory: Path, model: ModelSpec, step: Step) -> bool:
    return files.exists(os.path.join(directory, _get_file_name(model, step)))


def read_program(directory: Path, model: ModelSpec, step: Step) -> LoweredProgram:
    """Refuses a program that was compiled for anything but `model`."""
    names = sorted(name for name in files.list_directory(directory) if name.endswith(_SUFFIX))
    if not names:
        raise UsageError(f"program_dir {directory} has no programs. mtf-embed compile writes them.")
    # Where the program is missing, any other shows whether a setting is the cause.
    name = _get_file_name(model, step)
    path = os.path.join(directory, name if name in names else names[0])
    try:
        content = json.loads(gzip.decompress(files.read_bytes(path)))
        compiled_for, fields = dict(content["model"]), content["program"]
    except (EOFError, gzip.BadGzipFile, KeyError, TypeError, ValueError, zlib.error) as error:
        raise UsageError(f"{path} is damaged: {get_first_line(error)}") from error
    differences = [
        f"{key} is {compiled_for[key]!r}, not {value!r}"
        for key, value in _describe_model(model, step).items()
        if compiled_for.get(key, value) != value
    ]
    if differences:
        raise UsageError(
            f"The programs in {directory} were compiled for other settings: "
            f"{'; '.join(differences)}. Run mtf-embed compile again."
        )
    if name not in names:
        raise UsageError(
            f"program_dir {directory} has no program {step}. Run mtf-embed compile again, with "
            "the beam_size, top_k or all_programs that this request needs."
        )
    variables = {name: VariableSpec(**spec) for name, spec in fields["variables"].items()}
    return LoweredProgram(**fields | {"variables": variables})
