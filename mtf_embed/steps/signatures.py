"""The steps that an engine can compile, and their inputs. Only `build` imports TensorFlow."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from mtf_embed.config.schema import MIN_TEMPERATURE, Config
from mtf_embed.data.converters import get_converter

# Maps the layers, the variables' types, a `Program` and the inputs to the outputs by name.
Builder = Callable[..., dict[str, Any]]

Shape = tuple[int | None, int | None]  # Rows and length.
DYNAMIC_SHAPE = None, None
STATE_PREFIX = "state_"
MAX_STOP_BYTES = 1024
_UNUSED_IN_DECODING = "targets", "positions", "segments"


class InputSpec(NamedTuple):
    dtype: str
    shape: tuple[int | None, ...] = ()  # None is a dynamic size.
    is_sharded: bool = False  # A feature of [batch, length], of which a device gets its part.


def match_samplers(temperature: Any, top_k: Any, top_p: Any) -> dict[str, Any]:
    """Whether each sampler applies, for numbers or for tensors. The first that does is used."""
    return {
        "greedy": (temperature < MIN_TEMPERATURE) | ((top_k > 0) & (top_k < 2)),
        "top_k": top_k > 0,
        "nucleus": top_p < 1,
        "sample": top_p >= 1,
    }


@dataclasses.dataclass(frozen=True)
class Strategy:
    """The decoding options that shape the program. The rest are its inputs."""

    sampler: str | None = "sample"  # Or "beam". None leaves the choice to run time.
    beam_size: int = 1
    max_top_k: int | None = None
    # With `decoding.constraints`, and with prompts for an encoder-decoder's decoder too.
    is_constrained: bool = False

    def __str__(self) -> str:
        size = self.beam_size if self.sampler == "beam" else self.max_top_k or ""
        return f"{self.sampler}{size}{'_constrained' * self.is_constrained}"


@dataclasses.dataclass(frozen=True)
class Step:
    """Declares the model's weights, and computes nothing. The other steps override what differs."""

    has_small_operations: ClassVar[bool] = False  # If so, a CPU runs them on one thread.

    def __str__(self) -> str:
        return "weights"

    def describe_inputs(self, config: Config) -> dict[str, InputSpec]:
        return {}

    def get_builder(self) -> Builder:
        from mtf_embed.steps.weights import declare_weights

        return declare_weights


def _describe_features(config: Config, shape: tuple[int | None, ...]) -> dict[str, InputSpec]:
    return dict.fromkeys(
        get_converter(config).feature_names, InputSpec("int32", shape, is_sharded=True)
    )


@dataclasses.dataclass(frozen=True)
class TrainStep(Step):
    """Updates the variables from one batch, and returns its metrics.

    Each host may give its own "stop_signal". The metric of that name is the largest.
    """

    has_dropout: bool = True

    def __str__(self) -> str:
        return "train" if self.has_dropout else "train_without_dropout"

    def describe_inputs(self, config: Config) -> dict[str, InputSpec]:
        features = _describe_features(config, (config.batch_size, config.sequence_length))
        scalars = {"step": "int32", "learning_rate": "float32", "stop_signal": "int32"}
        return features | {name: InputSpec(dtype) for name, dtype in scalars.items()}

    def get_builder(self) -> Builder:
        from mtf_embed.steps.train import build_train_step

        return functools.partial(build_train_step, has_dropout=self.has_dropout)


@dataclasses.dataclass(frozen=True)
class ScoreStep(Step):
    """Returns each position's "log_probs", "hidden_states", or "embeddings" of the targets."""

    shape: Shape = DYNAMIC_SHAPE
    output: str = "log_probs"
    is_tree: bool = False  # See `inference.prefix_trees`.

    def __str__(self) -> str:
        return "score_{}{}_{}x{}".format(self.output, "_tree" * self.is_tree, *self.shape)

    def describe_inputs(self, config: Config) -> dict[str, InputSpec]:
        features = _describe_features(config, self.shape)
        return features | ({"subtree_ends": features["targets"]} if self.is_tree else {})

    def get_builder(self) -> Builder:
        from mtf_embed.steps.score import build_score_step

        return functools.partial(build_score_step, self.output)


def _describe_prompts(config: Config, shape: Shape) -> dict[str, InputSpec]:
    names = [x for x in get_converter(config).feature_names if x not in _UNUSED_IN_DECODING]
    return dict.fromkeys(names, InputSpec("int32", shape)) | {
        "last_index": InputSpec("int32", shape[:1])
    }


@dataclasses.dataclass(frozen=True)
class DecodeStep(Step):
    """Extends each row of "inputs" after "last_index" by at most "limits" new tokens.

    It returns their "ids", [rows, hypotheses, length], and in beam search their "log_probs".
    """

    shape: Shape = DYNAMIC_SHAPE
    strategy: Strategy = dataclasses.field(default_factory=Strategy)
    has_small_operations = True

    def __str__(self) -> str:
        return "decode_{}_{}x{}".format(self.strategy, *self.shape)

    def describe_inputs(self, config: Config) -> dict[str, InputSpec]:
        by_row = InputSpec("int32", self.shape[:1])
        inputs = (
            _describe_prompts(config, self.shape)
            | dict.fromkeys(["limits", "seeds", "prompt_keys", "repeats", "first_steps"], by_row)
            | {"blocked_ids": InputSpec("int32", (2,))}
            | dict.fromkeys(["top_k", "hypothesis_count"], InputSpec("int32"))
            | dict.fromkeys(["temperature", "top_p"], InputSpec("float32"))
        )
        if self.strategy.is_constrained:
            inputs |= {"history": inputs["inputs"], "history_lengths": by_row, "min_tokens": by_row}
            inputs |= {
                "ngram_size": InputSpec("int32"),
                "stop_bytes": InputSpec("int32", (MAX_STOP_BYTES,)),
            }
        return inputs

    def get_builder(self) -> Builder:
        from mtf_embed.steps import decode

        return decode.make_builder(self.strategy)


@dataclasses.dataclass(frozen=True)
class ReadStep(Step):
    """Returns the "hidden_states" at "last_index" of "inputs", and the KV caches up to there.

    With `state`, the specs of such caches, it takes those up to the position before.
    """

    shape: Shape = DYNAMIC_SHAPE
    state: tuple[tuple[str, InputSpec], ...] = ()
    has_small_operations = True

    def __str__(self) -> str:
        return "{}_{}x{}".format("extend" if self.state else "prefill", *self.shape)

    def describe_inputs(self, config: Config) -> dict[str, InputSpec]:
        return _describe_prompts(config, self.shape) | dict(self.state)

    def with_state(self, outputs: Mapping[str, tuple[str, Sequence[int]]]) -> "ReadStep":
        """The step that follows one whose outputs have these types and shapes."""
        state = (
            (name, InputSpec(dtype, tuple(size if self.shape[0] else None for size in shape)))
            for name, (dtype, shape) in sorted(outputs.items())
            if name.startswith(STATE_PREFIX)
        )
        return ReadStep(self.shape, tuple(state))

    def get_builder(self) -> Builder:
        from mtf_embed.steps.predict import build_read_step

        return build_read_step


@dataclasses.dataclass(frozen=True)
class TopKStep(Step):
    """The "ids" and "log_probs" of the likeliest tokens whose "mask" is 0, for "hidden_states"."""

    row_count: int | None
    max_top_k: int
    has_small_operations = True

    def __str__(self) -> str:
        return f"top{self.max_top_k}_{self.row_count}"

    def describe_inputs(self, config: Config) -> dict[str, InputSpec]:
        return {
            "hidden_states": InputSpec("float32", (self.row_count, config.d_model)),
            "mask": InputSpec("float32", (config.token_count,)),
            "top_k": InputSpec("int32"),
        }

    def get_builder(self) -> Builder:
        from mtf_embed.steps.predict import build_top_k_step

        return functools.partial(build_top_k_step, self.max_top_k)
