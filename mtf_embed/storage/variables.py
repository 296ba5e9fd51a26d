"""A model's variables as the host sees them: their specifications, shards and initial values."""

import dataclasses
import math
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

SLOT_MARK = "_slot_"  # In the names of the optimizer's variables.
# With weight averaging, the optimizer's own copy of each weight has this before its name.
ITERATE_PREFIX = f"iterate{SLOT_MARK}/"
_BLOCK_ELEMENTS = 2**18

# A start and a stop along each axis.
Region = tuple[tuple[int, int], ...]
Regions = Mapping[str, list[Region]]
Shards = dict[str, dict[Region, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class VariableSpec:
    shape: list[int]
    dtype: str
    shard_shape: list[int]  # The last shard along an axis may be padded to it.
    mesh_axes: list[str | None]  # The one that shards each axis.
    # A normal distribution, or every initial value where a custom layer has another initializer.
    mean: float | list = 0.0
    stddev: float = 0.0


def get_full_region(shape: list[int] | tuple[int, ...]) -> Region:
    return tuple((0, size) for size in shape)


def to_slices(region: Region) -> tuple[slice, ...]:
    return tuple(slice(*bounds) for bounds in region)


def initialize_shards(specs: Mapping[str, VariableSpec], regions: Regions, seed: int) -> Shards:
    """The values depend on `seed` and each variable's name, and not on how it is sharded."""

    def initialize(name: str) -> dict[Region, np.ndarray]:
        key = [seed, zlib.crc32(name.removeprefix(ITERATE_PREFIX).encode())]
        return {region: _initialize_region(specs[name], region, key) for region in regions[name]}

    with ThreadPoolExecutor() as pool:
        return dict(zip(regions, pool.map(initialize, regions), strict=True))


def copy_shards(shards: dict[Region, np.ndarray]) -> dict[Region, np.ndarray]:
    return {region: value.copy() for region, value in shards.items()}


def _initialize_region(spec: VariableSpec, region: Region, key: list[int]) -> np.ndarray:
    means = np.broadcast_to(np.asarray(spec.mean, np.float32), spec.shape)
    values = np.array(means[to_slices(region)], order="C")
    if not spec.stddev:
        return values
    # Each block of rows has its own generator, so a shard draws only the blocks that it overlaps.
    (start, stop), *others = region or [(0, 1)]
    rows = np.atleast_1d(values)
    block_rows = max(_BLOCK_ELEMENTS // math.prod(spec.shape[1:]), 1)
    for first in range(start - start % block_rows, stop, block_rows):
        shape = [min(block_rows, stop - first), *spec.shape[1:]]
        noise = np.random.default_rng([*key, first]).standard_normal(shape, np.float32)
        noise = noise[max(start - first, 0) :, *to_slices(tuple(others))]
        rows[max(first - start, 0) :][: len(noise)] += noise * np.float32(spec.stddev)
    return values
