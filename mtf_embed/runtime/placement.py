"""The `placement` engine: a TensorFlow session on one host's CPU, with dynamic shapes."""

import functools
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mtf_embed.compat import CallableOptions, mtf, tf
from mtf_embed.mesh.program import Program, TensorDict
from mtf_embed.ops.onednn import HAS_ONEDNN
from mtf_embed.ops.single_threaded import INLINE_RUN_OPTIONS, run_single_threaded
from mtf_embed.runtime.builder import StepBuilder
from mtf_embed.runtime.distributed import Hosts
from mtf_embed.runtime.engine import CompiledStep, Engine, ModelSpec
from mtf_embed.steps.signatures import Builder, Step, TrainStep
from mtf_embed.storage.variables import Regions, Shards, get_full_region

# For so few rows, handing operations to other threads costs more than it gains.
_FEW_ROWS = 2


def has_native_bfloat16() -> bool:
    cpu_info = pathlib.Path("/proc/cpuinfo")
    flags = set(cpu_info.read_text().split()) if cpu_info.exists() else set()
    return HAS_ONEDNN and bool(flags & {"amx_bf16", "avx512_bf16"})


class _SingleThreadedProgram(Program):
    packs_weights = False

    def build_loop(self, build: Callable[[], TensorDict]) -> TensorDict:
        return run_single_threaded(build, pack=self.packs_weights)


class PlacementEngine(Engine):
    """Each slice of each operation is a TensorFlow op of its own, on a logical CPU device."""

    name = "placement"
    supports_dynamic_shapes = True

    def __init__(self, model: ModelSpec, hosts: Hosts) -> None:
        super().__init__(model, hosts)
        count = self.layout.device_count
        # With the device "", Mesh TensorFlow keeps one copy of each variable, not two.
        self._devices = [f"/device:CPU:{index}" for index in range(count)] if count > 1 else [""]
        self.overlaps_batches = count == 1
        is_bfloat16 = model.activation_dtype == "bfloat16"
        self.supports_single_threaded_loops = (
            count == 1 and HAS_ONEDNN and (not is_bfloat16 or has_native_bfloat16())
        )
        # Each strategy would pack a copy. With one, bfloat16 takes float32's memory.
        self._may_pack_weights = is_bfloat16
        self._builder = StepBuilder(model)
        self.layers_accept_any_shape = self._builder.layers.supports_dynamic_shapes
        self.graph = tf.Graph()
        self.graph.seed = self.config.seed
        self.options = tf.ConfigProto(
            allow_soft_placement=True, device_count={"CPU": count, "GPU": 0}
        )
        _shorten_graph_rewriting(self.options.graph_options.rewrite_options)
        self._masters: dict[str, tf.Variable] = {}
        self._scatter_ops: list[tf.Operation] = []
        self._gather_ops: list[tf.Operation] = []

    @functools.cached_property
    def session(self) -> tf.Session:
        return tf.Session(graph=self.graph, config=self.options)

    def build(
        self, builder: Builder, inputs: TensorDict, is_single_threaded: bool = False
    ) -> TensorDict:
        """Adds a step to `graph`, which must be the default graph."""
        impl = mtf.placement_mesh_impl.PlacementMeshImpl(*self.layout.mesh_arguments, self._devices)
        program = _SingleThreadedProgram(impl) if is_single_threaded else Program(impl)
        if is_single_threaded:
            program.packs_weights, self._may_pack_weights = self._may_pack_weights, False
        outputs = self._builder.build(builder, program, inputs)
        specs = self._builder.describe_variables(program, is_sharded=False)
        if specs.keys() - self.variables.keys():
            self.variables |= specs
            self._masters |= {x.name: x.get_master() for x in program.graph.all_variables}
            self._scatter_ops.append(program.copy_masters_to_slices())
            if self.model.is_training:
                self._gather_ops.append(program.copy_slices_to_masters())
        return outputs

    def compile(self, step: Step) -> CompiledStep:
        is_single_threaded = (
            step.has_small_operations
            and self.supports_single_threaded_loops
            and self.layers_accept_any_shape
        )
        with self.graph.as_default():
            inputs = {
                name: tf.placeholder(spec.dtype, spec.shape, name)
                for name, spec in step.describe_inputs(self.config).items()
            }
            outputs = self.build(step.get_builder(), inputs, is_single_threaded)
        if is_single_threaded:
            return self._make_inline_callable(inputs, outputs)
        may_run_inline = self.layout.device_count == 1 and not isinstance(step, TrainStep)

        def run_step(values: Mapping[str, Any]) -> Mapping[str, Any]:
            is_inline = may_run_inline and len(values[next(iter(inputs))]) <= _FEW_ROWS
            feeds = {placeholder: values[name] for name, placeholder in inputs.items()}
            return self.session.run(outputs, feeds, INLINE_RUN_OPTIONS if is_inline else None)

        return run_step

    def _make_inline_callable(self, inputs: TensorDict, outputs: TensorDict) -> CompiledStep:
        """`Session.run` would spend a millisecond in Python on a step's many feeds and fetches."""
        feeds, fetches = ([x.name for x in tensors.values()] for tensors in (inputs, outputs))
        options = CallableOptions(feed=feeds, fetch=fetches, run_options=INLINE_RUN_OPTIONS)
        call = self.session._make_callable_from_options(options)
        dtypes = {name: x.dtype.as_numpy_dtype for name, x in inputs.items()}

        def run_step(values: Mapping[str, Any]) -> Mapping[str, Any]:
            results = call(*(np.asarray(values[name], dtype) for name, dtype in dtypes.items()))
            return dict(zip(outputs, results, strict=True))

        return run_step

    def get_local_regions(self) -> Regions:
        return {name: [get_full_region(spec.shape)] for name, spec in self.variables.items()}

    def set_variables(self, shards: Shards) -> None:
        initializers = {name: master.initializer for name, master in self._masters.items()}
        feeds = {op.inputs[1]: shards.pop(name).popitem()[1] for name, op in initializers.items()}
        self.session.run(initializers, feeds)
        self.session.run(self._scatter_ops)

    def get_variables(self, names: Sequence[str]) -> Shards:
        self.session.run(self._gather_ops)
        values = self.session.run({name: self._masters[name] for name in names})
        return {name: {get_full_region(value.shape): value} for name, value in values.items()}

    def close(self) -> None:
        if "session" in vars(self):
            self.session.close()


def _shorten_graph_rewriting(options: Any) -> None:
    """These passes take half of the time to the first step, and make no step faster."""
    options.meta_optimizer_iterations = options.ONE
    options.memory_optimization = options.NO_MEM_OPT
    for name in "arithmetic_optimization", "layout_optimizer", "remapping", "shape_optimization":
        setattr(options, name, options.OFF)
