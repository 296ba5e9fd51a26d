import itertools

import numpy as np
import pytest
import tensorstore
from hypothesis import given
from hypothesis import strategies as st

from mtf_embed.storage import checkpoints, variables
from mtf_embed.storage.variables import VariableSpec, get_full_region, to_slices


def split_into_regions(shape, counts):
    """The shard's shape and each shard's region, of which the last may be short or empty."""
    shard_shape = [-(-size // count) for size, count in zip(shape, counts, strict=True)]
    bounds = [
        {(min(i * step, size), min(i * step + step, size)) for i in range(count)}
        for size, step, count in zip(shape, shard_shape, counts, strict=True)
    ]
    return shard_shape, list(itertools.product(*bounds))


@st.composite
def sharded_shapes(draw):
    shape = draw(st.lists(st.integers(1, 9), max_size=3))
    counts = st.tuples(*[st.integers(1, 4)] * len(shape))
    return shape, draw(counts), draw(counts)


@given(sharded_shapes())
def test_shards_of_one_mesh_read_back_on_another(tmp_path_factory, case):
    (shape, saving, loading), directory = case, tmp_path_factory.mktemp("checkpoints")
    value = np.float32(np.random.default_rng(0).integers(0, 2, shape))  # Some chunks are all zeros.
    shard_shape, regions = split_into_regions(shape, saving)
    specs, path = (
        {"a/b": VariableSpec(shape, "float32", shard_shape, [])},
        checkpoints.get_path(directory, 3),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "CHUNK_ELEMENTS", 5)
        for region in regions:
            checkpoints.write_shards(
                path, specs, {"a/b": {region: np.array(value[to_slices(region)])}}
            )
        assert checkpoints.list_steps(directory) == []
        checkpoints.write_index(path, specs, {})
    regions = split_into_regions(shape, loading)[1]
    shards = checkpoints.read_step(directory, 3, lambda x: x.read({"a/b": regions}))
    for region in regions:
        np.testing.assert_array_equal(shards["a/b"][region], value[to_slices(region)])
    plain = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{path}/a.b/"}).result()
    np.testing.assert_array_equal(plain.read().result(), value)


@given(sharded_shapes())
def test_initial_values_do_not_depend_on_the_sharding(case):
    shape, counts, _ = case
    specs, full = {"w": VariableSpec(shape, "float32", shape, [], 0.0, 1.0)}, get_full_region(shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(variables, "_BLOCK_ELEMENTS", 7)
        shards = variables.initialize_shards(
            specs, {"w": [full, *split_into_regions(shape, counts)[1]]}, 1
        )["w"]
    assert np.all(shards[full])
    for region, shard in shards.items():
        np.testing.assert_array_equal(shard, shards[full][to_slices(region)])


def test_initial_values_are_independent_normals():
    shape = [3000, 300]
    specs = dict.fromkeys("ab", VariableSpec(shape, "float32", shape, [], 1.0, 0.5))
    regions = dict.fromkeys("ab", (get_full_region(shape),))
    a, b = (x.popitem()[1] for x in variables.initialize_shards(specs, regions, 0).values())
    assert (a.mean(), a.std()) == pytest.approx((1, 0.5), abs=0.002)
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.005
    assert len(np.unique(a, axis=0)) == len(a)
