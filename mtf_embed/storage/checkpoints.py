"""Checkpoints: `step-N/` holds a Zarr 3 array for each variable, and an index that is written last.

Each host writes its own shards, as whole chunks. Any region can be read, on any mesh.
"""

import hashlib
import json
import logging
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypeVar

import numpy as np
import tensorstore as ts

from mtf_embed import files
from mtf_embed.errors import RetryableError, UsageError, get_first_line
from mtf_embed.files import Path
from mtf_embed.storage import format_1
from mtf_embed.storage.variables import (
    SLOT_MARK,
    Regions,
    Shards,
    VariableSpec,
    get_full_region,
    to_slices,
)

T = TypeVar("T")

CHUNK_ELEMENTS = 2**21
_INDEX = "index.json"
_STEP_DIRECTORY = re.compile(r"step-(\d+)")

_log = logging.getLogger(__name__)


class DamagedCheckpointError(Exception):
    pass


class Checkpoint(Protocol):
    shapes: dict[str, list[int]]
    metadata: dict[str, float]

    def read(self, regions: Regions) -> Shards:
        """Verifies the checksums."""


def get_path(directory: Path, step: int) -> str:
    return os.path.join(directory, f"step-{step}")


def _has_index(directory: Path, step: int) -> bool:
    return files.exists(os.path.join(get_path(directory, step), _INDEX))


def _list_step_directories(directory: Path) -> list[int]:
    matches = map(_STEP_DIRECTORY.fullmatch, files.list_directory(directory))
    return [int(match[1]) for match in matches if match]


def list_steps(directory: Path) -> list[int]:
    """The complete checkpoints of either format, newest first."""
    # In this order, a step that is being migrated is in at least one of the two listings.
    steps = set(format_1.list_steps(directory))
    steps.update(x for x in _list_step_directories(directory) if _has_index(directory, x))
    return sorted(steps, reverse=True)


def _open_array(path: str, name: str, array: Mapping[str, Any], **mode: Any) -> Any:
    """Returns a future. A missing chunk is an error, where Zarr would read it as zeros."""
    location = os.path.join(path, name.replace("/", "."), "").removeprefix("file://")
    metadata = {
        "shape": array["shape"],
        "data_type": array["dtype"],
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": array["chunk_shape"]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
    }
    spec = {
        "driver": "zarr3",
        "kvstore": location if files.is_url(location) else {"driver": "file", "path": location},
        "metadata": metadata,
        "fill_missing_data_reads": False,
        "store_data_equal_to_fill_value": True,
    }
    return ts.open(spec, open=True, **mode)


def _compute_checksum(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


class _ZarrCheckpoint:
    def __init__(self, path: str) -> None:
        index = json.loads(files.read_bytes(os.path.join(path, _INDEX)))
        if index.pop("checksum") != _compute_checksum(index):
            raise ValueError(f"{_INDEX} does not match its checksum.")
        self._path, self._arrays, self.metadata = path, index["arrays"], index["metadata"]
        self.shapes = {name: array["shape"] for name, array in self._arrays.items()}

    def read(self, regions: Regions) -> Shards:
        futures = {}
        for name, own in regions.items():
            array = _open_array(self._path, name, self._arrays[name], assume_metadata=True).result()
            futures[name] = {region: array[to_slices(region)].read() for region in own}
        return {name: {k: v.result() for k, v in own.items()} for name, own in futures.items()}


def describe_error(error: Exception) -> str:
    """TensorStore wraps the cause in its whole call chain, and appends its specification."""
    if match := re.search(r"\[os_error_code='(\d+)'\]", str(error)):
        return os.strerror(int(match[1]))
    return re.split(r" \[\w[\w ]*='", get_first_line(error))[0]


def read_step(directory: Path, step: int, read: Callable[[Checkpoint], T]) -> T:
    """Applies `read` to a checkpoint, whose failures become `DamagedCheckpointError`."""
    path = get_path(directory, step)
    try:
        open_checkpoint = _ZarrCheckpoint if _has_index(directory, step) else format_1.Checkpoint
        if open_checkpoint is format_1.Checkpoint and step not in format_1.list_steps(directory):
            raise FileNotFoundError(f"{path} was deleted.")
        return read(open_checkpoint(path))
    except UsageError:
        raise
    except (AttributeError, FileNotFoundError, LookupError, TypeError, ValueError) as error:
        raise DamagedCheckpointError(describe_error(error)) from error


def read_newest(directory: Path, read: Callable[[int], T]) -> T:
    """`read(step)` for the newest step at which it raises no `DamagedCheckpointError`."""
    damaged: set[int] = set()
    # A trainer may replace the checkpoints meanwhile, so they are listed again after a failure.
    while steps := [step for step in list_steps(directory) if step not in damaged]:
        try:
            return read(steps[0])
        except DamagedCheckpointError as error:
            if steps[0] in list_steps(directory):
                damaged.add(steps[0])
                path = get_path(directory, steps[0])
                _log.warning("Skipping the damaged checkpoint %s: %s", path, error)
    raise UsageError(f"{directory} has no checkpoint that can be read.")


def read_arrays(checkpoint: Checkpoint, names: Iterable[str]) -> dict[str, np.ndarray]:
    shards = checkpoint.read({name: [get_full_region(checkpoint.shapes[name])] for name in names})
    return {name: array for name, own in shards.items() for array in own.values()}


def read_weights(directory: Path) -> dict[str, np.ndarray]:
    def read(checkpoint: Checkpoint) -> dict[str, np.ndarray]:
        return read_arrays(checkpoint, [x for x in checkpoint.shapes if SLOT_MARK not in x])

    return read_newest(directory, lambda step: read_step(directory, step, read))


def read_metadata(directory: Path) -> dict[str, float]:
    """That of the newest readable checkpoint, with its "step"; empty if there is none."""

    def read(step: int) -> dict[str, float]:
        return read_step(directory, step, lambda checkpoint: checkpoint.metadata) | {"step": step}

    try:
        return read_newest(directory, read)
    except UsageError:
        return {}


def _describe_array(spec: VariableSpec) -> dict[str, Any]:
    """No chunk spans two shards, so no two hosts write the same file."""
    chunk_shape = list(spec.shard_shape)
    if chunk_shape and chunk_shape[0] == spec.shape[0]:
        chunk_count = min(-(-math.prod(chunk_shape) // CHUNK_ELEMENTS), chunk_shape[0])
        chunk_shape[0] = -(-chunk_shape[0] // chunk_count)
    return {"shape": spec.shape, "dtype": spec.dtype, "chunk_shape": chunk_shape}


def write_shards(path: str, specs: Mapping[str, VariableSpec], shards: Shards) -> None:
    try:
        _write_shards(path, specs, shards)
    except ValueError as error:
        raise RetryableError(f"Could not write {path}: {describe_error(error)}.") from error


def _write_shards(path: str, specs: Mapping[str, VariableSpec], shards: Shards) -> None:
    arrays = {
        name: _open_array(path, name, _describe_array(specs[name]), create=True) for name in shards
    }
    futures = [
        arrays[name]
        .result()[to_slices(region)]
        .write(value, can_reference_source_data_indefinitely=True)
        for name, own in shards.items()
        for region, value in own.items()
        if value.size
    ]
    # After a failure, no write may still be running when the directory is deleted.
    for error in [future.exception() for future in futures]:
        if error:
            raise error


def write_index(
    path: str, specs: Mapping[str, VariableSpec], metadata: Mapping[str, float]
) -> None:
    """Completes a checkpoint whose shards are all written."""
    arrays = {name: _describe_array(spec) for name, spec in specs.items()}
    index: dict[str, Any] = {"arrays": arrays, "metadata": dict(metadata)}
    index["checksum"] = _compute_checksum(index)
    files.write_bytes(os.path.join(path, _INDEX), json.dumps(index).encode())


def write_arrays(
    directory: Path,
    arrays: Mapping[str, np.ndarray],
    step: int = 0,
    metadata: Mapping[str, float] | None = None,
) -> None:
    """Writes a complete checkpoint from one host."""
    specs = {
        name: VariableSpec([*x.shape], x.dtype.name, [*x.shape], [None] * x.ndim)
        for name, x in arrays.items()
    }
    path = get_path(directory, step)
    delete_step(directory, step)
    write_shards(path, specs, {name: {get_full_region(x.shape): x} for name, x in arrays.items()})
    write_index(path, specs, metadata or {})


def delete_step(directory: Path, step: int) -> None:
    """The index goes first, so that a kill leaves nothing that looks complete."""
    path = get_path(directory, step)
    if not os.path.islink(path):
        files.remove(os.path.join(path, _INDEX))
    files.remove(path)


def delete_steps_except(directory: Path, kept_steps: list[int]) -> None:
    """Also deletes what an interrupted save left."""
    for step in set(_list_step_directories(directory)) - set(kept_steps):
        delete_step(directory, step)
    format_1.delete_steps_except(directory, kept_steps)
