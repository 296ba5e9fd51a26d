"""The time of each kernel that a JAX function runs on a GPU."""

import collections
import pathlib
import tempfile
from collections.abc import Callable
from typing import Any

import jax

_CALL_COUNT = 3


def profile_kernels(function: Callable[[], Any]) -> list[tuple[str, float, float]]:
    """Each kernel's name, milliseconds and launches in one call, slowest first."""
    durations = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            for _ in range(_CALL_COUNT):
                jax.block_until_ready(function())
        (path,) = pathlib.Path(directory).rglob("*.xplane.pb")
        for plane in jax.profiler.ProfileData.from_file(str(path)).planes:
            for line in plane.lines:
                if plane.name.startswith("/device:") and line.name.startswith("Stream"):
                    for event in line.events:
                        durations[event.name].append(event.duration_ns / 1e6)
    totals = [(k, sum(v) / _CALL_COUNT, len(v) / _CALL_COUNT) for k, v in durations.items()]
    return sorted(totals, key=lambda total: -total[1])
