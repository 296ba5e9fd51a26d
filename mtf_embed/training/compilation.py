"""Lowers a run's programs ahead of time, so that running them needs no TensorFlow."""

import dataclasses
import itertools
import logging
import os
from typing import Any

from mtf_embed import files
from mtf_embed.data.text_files import Paths
from mtf_embed.errors import UsageError
from mtf_embed.files import Path
from mtf_embed.inference.batch_shapes import TOP_K_ROW_COUNTS, list_static_shapes
from mtf_embed.inference.generation_options import GenerationOptions, get_top_k_capacity
from mtf_embed.inference.prediction import MIN_TOP_K_CAPACITY
from mtf_embed.inference.prefix_trees import supports_trees
from mtf_embed.mesh.layout import choose_layout
from mtf_embed.runtime import programs
from mtf_embed.runtime.engine import ModelSpec
from mtf_embed.runtime.selection import choose_activation_dtype
from mtf_embed.steps.signatures import DecodeStep, ReadStep, ScoreStep, Step, TopKStep, TrainStep
from mtf_embed.training.dataset import RunRequest

_log = logging.getLogger(__name__)


def compile(
    model_dir: Path,
    program_dir: Path,
    train_file: Paths | None = None,
    valid_file: Paths | None = None,
    *,
    tpu: str | None = None,
    beam_size: int = 1,
    top_k: int | None = None,
    all_programs: bool = False,
    **options: Any,
) -> str:
    """Takes the arguments of `train`, and writes to `program_dir` alone.

    The programs train, score, decode greedily and sample, with a top-k of up to 64 or `top_k`.
    They also search with `beam_size` beams. Without a `mesh_shape` they are for one device.
    `all_programs` adds prefix sharing, prediction, constraints, hidden states and word vectors.
    """
    from mtf_embed.runtime.xla_lowering import Lowerer

    model_path, program_path = (
        os.path.join(os.path.realpath(x), "") for x in (model_dir, program_dir)
    )
    if program_path.startswith(model_path):
        raise UsageError(f"program_dir {program_dir} holds code, so it can't be in model_dir.")
    request = RunRequest(model_dir, train_file, valid_file, tpu=tpu, **options)
    if request.settings.config.engine == "placement":
        raise UsageError('Programs are for the xla engine, not for engine = "placement".')
    layout = choose_layout(request.settings.config, 1)
    settings, _ = request.resolve_settings()
    config = settings.config
    requests: list[Any] = [{"temperature": 0.0}, {"temperature": 1.0}, {"top_p": 0.5}]
    requests += [{"temperature": 1.0, "top_k": k} for k in (2, top_k)]
    requests += [{"temperature": 0.0, "beam_size": beam_size}]
    strategies = dict.fromkeys(GenerationOptions(**x).choose_strategy(config)[0] for x in requests)
    training = ModelSpec(
        settings, layout, choose_activation_dtype(config, request.platform, "xla"), True
    )
    inference = dataclasses.replace(training, is_training=False)
    _log.info("Lowering for %s, %s activations.", layout, training.activation_dtype)
    lowerers = {model.weight_dtype: Lowerer(model) for model in (training, inference)}
    lowered: list[tuple[ModelSpec, Step, programs.LoweredProgram]] = []

    def lower(step: Step, model: ModelSpec = inference) -> programs.LoweredProgram:
        lowered.append((model, step, lowerers[model.weight_dtype].lower(step)))
        return lowered[-1][-1]

    def list_shaped(step: Any) -> list[Any]:
        shapes = list_static_shapes(config, layout, step, accepts_any_shape)
        return [dataclasses.replace(step, shape=shape) for shape in shapes]

    accepts_any_shape = lower(Step()).layers_accept_any_shape
    lower(TrainStep(), training)
    if config.has_dropout:
        lower(TrainStep(has_dropout=False), training)
    if training.weight_dtype != inference.weight_dtype:
        lower(list_shaped(ScoreStep())[-1], training)
    steps: list[Step] = [ScoreStep(), *(DecodeStep(strategy=x) for x in strategies)]
    if all_programs:
        steps += [ScoreStep(output=output) for output in ("hidden_states", "embeddings")]
        steps += [
            DecodeStep(strategy=dataclasses.replace(x, is_constrained=True)) for x in strategies
        ]
        if accepts_any_shape and supports_trees(config, layout):
            steps.append(ScoreStep(is_tree=True))
        for step in list_shaped(ReadStep()):
            lower(step.with_state(lower(step).outputs))
        for row_count, capacity in itertools.product(
            TOP_K_ROW_COUNTS,
            {get_top_k_capacity(k, MIN_TOP_K_CAPACITY) for k in (1, 64, top_k or 1)},
        ):
            lower(TopKStep(row_count, capacity))
    for step in itertools.chain.from_iterable(map(list_shaped, steps)):
        lower(step)
    files.make_directory(program_dir)
    for model, step, program in lowered:
        programs.write_program(program_dir, model, step, program)
    programs.delete_programs_except(program_dir, [(model, step) for model, step, _ in lowered])
    return os.fspath(program_dir)
