"""The `xla` engine: JAX runs each device's lowered program, on any platform and on any hosts."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import NamedSharding, PartitionSpec

from mtf_embed import files
from mtf_embed.errors import UsageError
from mtf_embed.kernels.arrays import Backend
from mtf_embed.mesh.layout import Layout
from mtf_embed.runtime.distributed import Hosts
from mtf_embed.runtime.engine import CompiledStep, Engine, ModelSpec
from mtf_embed.runtime.linker import get_kernels, link_program
from mtf_embed.runtime.programs import LoweredProgram
from mtf_embed.steps.signatures import InputSpec, Step
from mtf_embed.storage.variables import Region, Regions, Shards, VariableSpec

_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    # cuBLAS is as fast for our matmuls, and needs no minutes of autotuning.
    "gpu": {"xla_gpu_enable_triton_gemm": False},
}


def shard_program(
    program: LoweredProgram,
    specs: Mapping[str, InputSpec],
    model: ModelSpec,
    mesh: Any,
    backend: Backend,
) -> Callable[..., Any]:
    """Maps inputs, the updated variables and the others to outputs and the updated variables."""
    run_on_device = link_program(program, get_kernels(backend, model))
    partitions = {name: PartitionSpec(*spec.mesh_axes) for name, spec in program.variables.items()}
    updated = {name: partitions.pop(name) for name in program.updated_variables}
    inputs = [_get_input_partition(spec, model.layout) for spec in specs.values()]

    def run_step(inputs: list[Any], updated: dict[str, Any], constant: dict[str, Any]) -> Any:
        results = iter(run_on_device(inputs, updated | constant))
        outputs = dict(zip(program.outputs, results, strict=False))
        return outputs, dict(zip(program.updated_variables, results, strict=True))

    return jax.shard_map(
        run_step,
        mesh=mesh,
        in_specs=(inputs, updated, partitions),
        out_specs=(PartitionSpec(), updated),
        check_vma=False,
    )


def _get_input_partition(spec: InputSpec, layout: Layout) -> PartitionSpec:
    return PartitionSpec(*map(layout.rules.get, ["batch", "length"] if spec.is_sharded else []))


def get_padded_shape(spec: VariableSpec, layout: Layout) -> tuple[int, ...]:
    counts = [layout.axes[axis] if axis else 1 for axis in spec.mesh_axes]
    return tuple(map(math.prod, zip(spec.shard_shape, counts, strict=True)))


def _clip_index(index: Any, shape: Sequence[int]) -> Region:
    """The part of a shard that is not padding."""
    return tuple(x.indices(size)[:2] for x, size in zip(index, shape, strict=True))


class XlaEngine(Engine):
    name = "xla"
    max_pending_steps = 2

    def __init__(
        self,
        model: ModelSpec,
        hosts: Hosts,
        devices: Sequence[Any],
        backend: Backend,
        get_program: Callable[[Step], LoweredProgram],
        has_program: Callable[[Step], bool] = lambda step: True,
    ) -> None:
        super().__init__(model, hosts)
        axes = self.layout.axes or {"batch": 1}
        grid = mesh_utils.create_device_mesh(
            [*axes.values()], devices, allow_split_physical_axes=True
        )
        self._mesh = jax.sharding.Mesh(grid, tuple(axes))
        self._backend, self._get_program = backend, get_program
        self._has_program = has_program
        self._compiler_options = _COMPILER_OPTIONS.get(devices[0].platform)
        self._arrays: dict[str, jax.Array] = {}
        if jax.config.jax_compilation_cache_dir is None:
            jax.config.update("jax_compilation_cache_dir", str(files.get_cache_directory("xla")))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)

    def compile(self, step: Step) -> CompiledStep:
        program, specs = self._get_program(step), step.describe_inputs(self.config)
        self.variables |= program.variables
        self.layers_accept_any_shape = program.layers_accept_any_shape
        function = jax.jit(
            shard_program(program, specs, self.model, self._mesh, self._backend),
            donate_argnums=1,
            compiler_options=self._compiler_options,
        )
        shardings = [
            NamedSharding(self._mesh, _get_input_partition(spec, self.layout))
            for spec in specs.values()
        ]
        constant_names = sorted(program.variables.keys() - program.updated_variables)

        def run_step(values: Mapping[str, Any]) -> Mapping[str, Any]:
            inputs = [self._prepare_input(values[name], x.dtype) for name, x in specs.items()]
            if self.hosts.count > 1:
                if not program.updated_variables:
                    self._require_same_inputs(inputs)
                inputs = [
                    jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
                    for x, sharding in zip(inputs, shardings, strict=True)
                ]
            updated = {name: self._arrays[name] for name in program.updated_variables}
            constant = {name: self._arrays[name] for name in constant_names}
            outputs, updated = function(inputs, updated, constant)
            self._arrays.update(updated)
            for output in outputs.values():
                output.copy_to_host_async()
            return outputs

        return run_step

    def _prepare_input(self, value: Any, dtype: str) -> Any:
        """On one host, another step's output, such as a KV cache, stays on its devices."""
        is_on_devices = isinstance(value, jax.Array) and self.hosts.count == 1
        return value if is_on_devices else np.asarray(value, dtype)

    def has_program(self, step: Step) -> bool:
        return self._has_program(step)

    def _require_same_inputs(self, inputs: list[np.ndarray]) -> None:
        checksums = self.hosts.all_gather([zlib.crc32(x.tobytes()) for x in inputs])
        if any(other != checksums[0] for other in checksums):
            raise UsageError("The hosts were given different inputs. Run the same command on each.")

    def _get_sharding(self, spec: VariableSpec) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec(*spec.mesh_axes))

    def get_local_regions(self) -> Regions:
        regions = {}
        for name, spec in self.variables.items():
            shape = get_padded_shape(spec, self.layout)
            make_indices = self._get_sharding(spec).addressable_devices_indices_map(shape).values()
            regions[name] = sorted({_clip_index(index, spec.shape) for index in make_indices})
        return regions

    def set_variables(self, shards: Shards) -> None:
        self._arrays.clear()
        for name, spec in self.variables.items():
            self._arrays[name] = self._make_array(spec, shards.pop(name))

    def _make_array(self, spec: VariableSpec, values: Mapping[Region, np.ndarray]) -> jax.Array:
        def get_shard(index: Any) -> np.ndarray:
            value = values[_clip_index(index, spec.shape)].astype(spec.dtype, copy=False)
            padding = [(0, x - y) for x, y in zip(spec.shard_shape, value.shape, strict=True)]
            return np.pad(value, padding) if np.any(padding) else value

        shape = get_padded_shape(spec, self.layout)
        return jax.make_array_from_callback(shape, self._get_sharding(spec), get_shard)

    def get_variables(self, names: Sequence[str]) -> Shards:
        owned = [
            (x, y) for x in names for y in self._arrays[x].addressable_shards if not y.replica_id
        ]
        for _, shard in owned:
            shard.data.copy_to_host_async()
        shards: Shards = {}
        for name, shard in owned:
            region = _clip_index(shard.index, self.variables[name].shape)
            unpadded: Any = (*(slice(stop - start) for start, stop in region), ...)
            value = np.asarray(shard.data)[unpadded]
            # On a CPU the array shares the buffer that the next step overwrites.
            shards.setdefault(name, {})[region] = value.copy() if self._backend == "cpu" else value
        return shards

    def get_local_rows(self) -> Sequence[int]:
        shape = (self.config.batch_size,)
        sharding = NamedSharding(self._mesh, PartitionSpec(self.layout.rules.get("batch")))
        make_indices = sharding.addressable_devices_indices_map(shape).values()
        return sorted({row for x in make_indices for row in range(*_clip_index(x, shape)[0])})

    def close(self) -> None:
        self._arrays.clear()
