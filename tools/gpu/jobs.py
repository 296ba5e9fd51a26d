"""The models that a bundle holds programs for, and how either side opens them."""

import dataclasses
import pathlib
from typing import Any

from mtf_embed.config.gin_loader import Settings as RunSettings
from mtf_embed.config.schema import Config
from mtf_embed.mesh.layout import Layout
from mtf_embed.runtime.engine import Engine, ModelSpec
from mtf_embed.runtime.selection import Runtime
from mtf_embed.steps.signatures import Builder, DecodeStep, InputSpec, Step, Strategy, TrainStep
from tools.benchmarks.shapes import MODEL, Settings
from tools.benchmarks.training import CONSTANT_RATE, make_clusters

PROMPT_LENGTH, NEW_TOKENS, DECODE_LENGTH = 8, 64, 128

_LARGE = MODEL | CONSTANT_RATE | {"activation_dtype": "bfloat16", "engine": "xla"}
_LARGE |= {"batch_size": 32, "sequence_length": 1024}
_WIDE = _LARGE | {"d_model": 1024, "d_ff": 4096, "num_heads": 16}


@dataclasses.dataclass(frozen=True)
class LossStep(Step):
    """The loss and its gradients. The hidden states are a variable, so they stay on the device."""

    def __str__(self) -> str:
        return "loss"

    def describe_inputs(self, config: Config) -> dict[str, InputSpec]:
        return {"targets": TrainStep().describe_inputs(config)["targets"]}

    def get_builder(self) -> Builder:
        return _build_loss_step


def _build_loss_step(layers: Any, dtype: Any, program: Any, inputs: Any) -> dict[str, Any]:
    from mtf_embed.compat import mtf, tf
    from mtf_embed.ops.variables import create_normal_weight, create_weight
    from mtf_embed.steps.weights import get_batch_dims
    from mtf_embed.transformer.model import Transformer

    mesh, dims = program.mesh, get_batch_dims(layers.config)
    softmax = Transformer(layers, mesh, dtype).softmax
    hidden_dtype = mtf.VariableDType(dtype.activation_dtype)
    hidden = create_normal_weight(mesh, "hidden", [*dims, softmax.output_dim], hidden_dtype, 1.0)
    targets = program.import_feature(inputs["targets"], dims)
    loss = (
        softmax.compute_loss(hidden, targets, mtf.ones(mesh, targets.shape), None).total
        / targets.size
    )
    sources = [variable.value for variable in program.graph.trainable_variables]
    for source, gradient in zip(sources, mtf.gradients([loss], sources), strict=True):
        name, zeros = f"{source.operation.name}_slot_gradient", tf.zeros_initializer()
        mtf.assign(
            create_weight(mesh, name, source.shape, mtf.VariableDType(source.dtype), zeros),
            gradient,
        )
    return {"loss": program.gather_tensor(loss)}


@dataclasses.dataclass(frozen=True)
class Job:
    settings: Settings
    step: Step
    must: float  # The speed over the best form of PyTorch.
    goal: float

    @property
    def model(self) -> ModelSpec:
        settings, is_training = (
            RunSettings(Config(**self.settings)),
            not isinstance(self.step, DecodeStep),
        )
        return ModelSpec(settings, Layout({}, {}), "bfloat16", is_training)

    def create_engine(self, program_dir: pathlib.Path) -> Engine:
        model = self.model
        runtime = Runtime(model.settings.config, model.is_training, program_dir=program_dir)
        return runtime.create_engine(model.settings)


def list_jobs(is_small: bool) -> dict[str, Job]:
    """With `is_small`, the same jobs at sizes that a CPU runs in seconds."""
    billion = _WIDE | make_clusters((60_000, 1024), (100_000, 256), (633_471, 64))
    wikitext = _WIDE | make_clusters((20_000, 1024), (40_000, 256), (207_735, 64))
    wikitext |= {"decoder_layers": ["att", "drd"] * 16, "batch_size": 8, "sequence_length": 3072}
    jobs = {
        "loss": Job(_LARGE, LossStep(), 2, 3),
        "step_large": Job(_LARGE, TrainStep(), 1.3, 2),
        "step_793471_words": Job(
            billion | {"batch_size": 128, "sequence_length": 256}, TrainStep(), 1.5, 2
        ),
        "step_wikitext_103": Job(wikitext, TrainStep(), 1, 1.3),
    }
    for rows in 1, 64:
        step = DecodeStep((rows, DECODE_LENGTH), Strategy())
        jobs[f"sampling_batch_{rows}"] = Job(_LARGE | {"batch_size": rows}, step, 1.5, 3)
    if not is_small:
        return jobs
    small = {
        "d_model": 32,
        "d_ff": 64,
        "num_heads": 2,
        "d_kv": 16,
        "decoder_layers": ["att", "drd"],
    }
    small |= make_clusters((200, 32), (300, 8), (501, 2)) | {"sequence_length": DECODE_LENGTH}
    return {
        name: dataclasses.replace(
            jobs[name], settings=jobs[name].settings | small | {"batch_size": 1}
        )
        for name in ("loss", "step_large", "sampling_batch_1")
    }
