"""Chooses a run's hosts, devices, layout, activation type and engine."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from mtf_embed.config.gin_loader import Settings
from mtf_embed.config.schema import Config
from mtf_embed.errors import UsageError
from mtf_embed.files import Path
from mtf_embed.mesh.layout import choose_layout
from mtf_embed.runtime import devices
from mtf_embed.runtime.distributed import DistributedOptions, Hosts, find_distributed_options
from mtf_embed.runtime.engine import Engine, ModelSpec
from mtf_embed.runtime.programs import has_program, read_program

_log = logging.getLogger(__name__)


def choose_activation_dtype(config: Config, backend: str, engine_name: str) -> str:
    if config.activation_dtype != "auto":
        return config.activation_dtype
    if engine_name == "placement":
        from mtf_embed.runtime.placement import has_native_bfloat16

        return "bfloat16" if has_native_bfloat16() else "float32"
    return "float32" if backend in ("cpu", "generic") else "bfloat16"


class Runtime:
    """Starts the hosts and devices, so that a run fails on them before it reads its data."""

    def __init__(
        self,
        config: Config,
        is_training: bool,
        tpu: str | None = None,
        program_dir: Path | None = None,
        distributed: DistributedOptions | None = None,
    ) -> None:
        self._is_training, self._program_dir = is_training, program_dir
        self._platform = platform = devices.choose_platform(config, tpu)
        distributed = find_distributed_options(
            distributed or DistributedOptions(), platform, is_training
        )
        if config.engine == "placement" and (distributed or program_dir is not None):
            raise UsageError('engine = "placement" supports neither several hosts nor program_dir.')
        is_xla = (
            config.engine == "xla" or platform != "cpu" or distributed or program_dir is not None
        )
        self._engine_name = "xla" if is_xla else "placement"
        devices.require_libraries(platform)
        self.hosts = hosts = Hosts(distributed)

        accelerators = (
            [] if platform == "cpu" else devices.get_accelerators(platform, hosts.count > 1)
        )
        self._layout = choose_layout(config, len(accelerators) or hosts.count)
        count = self._layout.device_count
        self._devices: list[Any] = accelerators[:count]
        needs_all = platform == "tpu" or hosts.count > 1
        if accelerators and (
            count > len(accelerators) or (needs_all and count < len(accelerators))
        ):
            raise UsageError(
                f"mesh_shape has {count} devices, but there are {len(accelerators)} "
                f"{platform.upper()} devices."
            )
        if is_xla and platform == "cpu":
            self._devices = devices.get_cpu_devices(count, hosts.count)
        self._backend: Any = devices.get_backend(self._devices[0]) if is_xla else "cpu"
        self._dtype = choose_activation_dtype(config, self._backend, self._engine_name)

    def create_engine(
        self,
        settings: Settings,
        find_vectors: Callable[[np.ndarray], np.ndarray] | None = None,
        find_stops: Callable[..., np.ndarray] | None = None,
    ) -> Engine:
        model = ModelSpec(
            settings, self._layout, self._dtype, self._is_training, find_vectors, find_stops
        )
        _log.info(
            "Using the %s engine on %d %s device(s) of %d host(s): %s, %s activations.",
            self._engine_name,
            self._layout.device_count,
            self._platform.upper(),
            self.hosts.count,
            self._layout,
            self._dtype,
        )
        if self._engine_name == "placement":
            from mtf_embed.runtime.placement import PlacementEngine

            return PlacementEngine(model, self.hosts)
        from mtf_embed.runtime.xla import XlaEngine

        arguments = model, self.hosts, self._devices, self._backend
        if self._program_dir is None:
            from mtf_embed.runtime.xla_lowering import Lowerer

            return XlaEngine(*arguments, Lowerer(model).lower)
        get, has = (
            functools.partial(x, self._program_dir, model) for x in (read_program, has_program)
        )
        return XlaEngine(*arguments, get, has)  # type: ignore[arg-type]
