"""The interface of an engine, which holds a model's variables and runs steps on them."""

import abc
import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mtf_embed.config.gin_loader import Settings
from mtf_embed.mesh.layout import Layout
from mtf_embed.runtime.distributed import Hosts
from mtf_embed.steps.signatures import Step
from mtf_embed.storage.variables import Regions, Shards, VariableSpec

# Maps unsharded NumPy inputs by name to outputs by name. Converting one to NumPy waits for it.
CompiledStep = Callable[[Mapping[str, Any]], Mapping[str, Any]]

_compile_lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """All that shapes a model's programs."""

    settings: Settings
    layout: Layout
    activation_dtype: str
    is_training: bool
    # Maps ids to their frozen vectors, if the model has any.
    find_vectors: Callable[[np.ndarray], np.ndarray] | None = None
    # See `inference.stop_strings`.
    find_stops: Callable[..., np.ndarray] | None = None

    @property
    def weight_dtype(self) -> str:
        """For inference, weights in the activation type save a cast at every step."""
        return "float32" if self.is_training else self.activation_dtype


class Engine(abc.ABC):
    name: str
    supports_dynamic_shapes = False
    # Whether a second batch at once would use cores that the first leaves idle.
    overlaps_batches = False
    # Whether dynamic lengths are padded to a few sizes. oneDNN keeps a kernel for each shape, so a
    # process that runs for long would otherwise grow.
    rounds_lengths = False
    # How many steps the host may start before it waits for the oldest.
    max_pending_steps = 0

    def __init__(self, model: ModelSpec, hosts: Hosts) -> None:
        self.model, self.hosts = model, hosts
        self.config, self.layout = model.settings.config, model.layout
        # These two are known once a step is compiled.
        self.variables: dict[str, VariableSpec] = {}
        self.layers_accept_any_shape = False
        self._compiled_steps: dict[Step, CompiledStep] = {}

    @property
    def operative_settings(self) -> Settings:
        """The settings, with the engine, the mesh and the activation type that were chosen."""
        mesh_shape, layout = self.layout.format_settings()
        return self.model.settings.with_values(
            engine=self.name,
            mesh_shape=mesh_shape or None,
            layout=layout or None,
            activation_dtype=self.model.activation_dtype,
        )

    @abc.abstractmethod
    def compile(self, step: Step) -> CompiledStep:
        """All steps share the variables. The first adds them, and they are then set once."""

    def get_compiled(self, step: Step) -> CompiledStep:
        """`compile`, once for each step, from any thread."""
        if step not in self._compiled_steps:
            with _compile_lock:
                self._compiled_steps[step] = self._compiled_steps.get(step) or self.compile(step)
        return self._compiled_steps[step]

    def has_program(self, step: Step) -> bool:
        """False if the step is missing from a `program_dir`."""
        return True

    @abc.abstractmethod
    def get_local_regions(self) -> Regions:
        """The parts of each variable that this host's devices hold."""

    @abc.abstractmethod
    def set_variables(self, shards: Shards) -> None:
        """Takes the values of all the local regions, and empties `shards`."""

    @abc.abstractmethod
    def get_variables(self, names: Sequence[str]) -> Shards:
        """A copy of the regions that this host saves. Each region belongs to one host."""

    def get_local_rows(self) -> Sequence[int]:
        """The rows of a training batch that this host's devices read."""
        return range(self.config.batch_size)

    @abc.abstractmethod
    def close(self) -> None:
        """Frees the variables."""
