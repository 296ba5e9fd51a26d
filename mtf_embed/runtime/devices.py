"""Which kind of device a run uses, and JAX's devices of that kind."""

import contextlib
import glob
import importlib.util
import os
from typing import Any

from mtf_embed.config.schema import Config
from mtf_embed.errors import UsageError, get_first_line

# JAX fixes the count when it starts, and a later model in the process may need more than the first.
_MIN_CPU_DEVICE_COUNT = 8
_MIN_TRITON_COMPUTE_CAPABILITY = 8.0
_REQUIRED_MODULES = {"gpu": "jax_triton", "tpu": "libtpu"}


def has_gpu() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and bool(
        glob.glob("/dev/nvidia[0-9]*") or glob.glob("/usr/lib/wsl/lib/libcuda.so*")
    )


def has_tpu() -> bool:
    if not (glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*")):
        return False
    from jax._src import hardware_utils

    return hardware_utils.num_available_tpu_chips_and_device_id()[0] > 0


def choose_platform(config: Config, tpu: str | None) -> str:
    """One of "cpu", "gpu" and "tpu". It starts no device."""
    if tpu not in (None, "local"):
        raise UsageError(f'tpu must be "local", not {tpu!r}: run the command on every TPU host.')
    if tpu and config.devices not in ("auto", "tpu"):
        raise UsageError(f"tpu can't be combined with devices = {config.devices!r}.")
    platform = "tpu" if tpu else config.devices
    if config.engine == "placement" and platform in ("gpu", "tpu"):
        raise UsageError(f'engine = "placement" runs on a CPU, not on a {platform.upper()}.')
    if platform != "auto":
        return platform
    if config.engine == "placement":
        return "cpu"
    return "tpu" if has_tpu() else "gpu" if has_gpu() else "cpu"


def _make_unusable_error(platform: str, reason: str) -> UsageError:
    return UsageError(
        f'No {platform.upper()} is usable. Run pip install ".[{platform}]" in a clone of '
        f'mtf_embed, or set devices = "cpu". {reason}'
    )


def require_libraries(platform: str) -> None:
    if (module := _REQUIRED_MODULES.get(platform)) and not importlib.util.find_spec(module):
        raise _make_unusable_error(platform, f"{module} is not installed.")


def get_accelerators(platform: str, is_distributed: bool) -> list[Any]:
    import jax

    name = "cuda" if platform == "gpu" else platform
    try:
        return jax.devices(name) if is_distributed else jax.local_devices(backend=name)
    except RuntimeError as error:
        raise _make_unusable_error(platform, get_first_line(error)) from error


def get_cpu_devices(count: int, host_count: int) -> list[Any]:
    """`count` logical devices, an equal number on each host."""
    import jax

    if count % host_count:
        raise UsageError(f"A mesh of {count} devices can't be shared by {host_count} hosts.")
    per_host = count // host_count
    with contextlib.suppress(RuntimeError):
        requested = max(per_host, _MIN_CPU_DEVICE_COUNT, jax.config.jax_num_cpu_devices)
        jax.config.update("jax_num_cpu_devices", requested)
        # JAX would otherwise start the accelerators too, and reserve their memory.
        if jax.config.jax_platforms is None:
            jax.config.update("jax_platforms", "cpu")
    make_indices = range(host_count) if host_count > 1 else [None]
    devices = [x for index in make_indices for x in jax.local_devices(index, "cpu")[:per_host]]
    if len(devices) < count:
        raise UsageError(
            f"The mesh needs {per_host} CPU devices, but JAX has started with fewer. Set "
            f"JAX_NUM_CPU_DEVICES={per_host} in the environment."
        )
    return devices


def get_backend(device: Any) -> Any:
    """The set of kernels for a device: see `kernels.arrays.Backend`."""
    if device.platform != "gpu":
        return device.platform
    is_supported = float(device.compute_capability) >= _MIN_TRITON_COMPUTE_CAPABILITY
    return "cuda" if is_supported else "generic"
