from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mtf_embed.compat import mtf, tf
from mtf_embed.mesh.program import Program
from mtf_embed.ops.einsum import einsum
from mtf_embed.ops.onednn import HAS_ONEDNN
from mtf_embed.ops.single_threaded import INLINE_RUN_OPTIONS, run_single_threaded
from mtf_embed.ops.variables import create_weight
from tests.harness import needs_native_bfloat16

# "b" is a batch, "r" and "s" are rows, "c" is columns, and "k" and "w" are summed.
SIZES = {"b": 2, "r": 3, "s": 2, "c": 7, "k": 4, "w": 256}


@st.composite
def generate_equations(draw):
    used = draw(st.sets(st.sampled_from(sorted(SIZES))))
    names = [[name for name in own if name in used] for own in ("brskw", "bckw", "brsc")]
    return ["".join(draw(st.permutations(own))) for own in names]


@settings(max_examples=60)
@given(generate_equations())
@example(["rw", "cw", "rc"])
@example(["rsw", "wc", "rsc"])
def test_einsum_and_gradients_equal_numpy(names):
    rng, (left, right, output) = np.random.default_rng(0), names
    x, y, outer = (np.float32(rng.normal(size=[SIZES[name] for name in own])) for own in names)
    dims = [[mtf.Dimension(name, SIZES[name]) for name in own] for own in names]
    # Lets these small sizes reach the swapped matmul and the batched kernel.
    low_thresholds = mock.patch.multiple(
        "mtf_embed.ops.onednn", _MIN_STREAMED_ELEMENTS=0, _CONFLICT_STRIDE=2
    )
    with low_thresholds, tf.Graph().as_default(), tf.Session() as session:
        program = Program(mtf.placement_mesh_impl.PlacementMeshImpl([], {}, [""]))
        *inputs, gradient = map(program.shard_tensor, map(tf.constant, (x, y, outer)), dims)
        result = einsum(*inputs, dims[2])
        outputs = [result, *mtf.gradients([result], inputs, [gradient])]
        actual = session.run(list(map(program.gather_tensor, outputs)))
    expected = [
        np.einsum(f"{left},{right}->{output}", x, y),
        np.einsum(f"{output},{right}->{left}", outer, y),
        np.einsum(f"{output},{left}->{right}", outer, x),
    ]
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, 1e-4, 1e-4)


ONEDNN_DTYPES = [
    pytest.param(tf.float32, marks=pytest.mark.skipif(not HAS_ONEDNN, reason="needs oneDNN")),
    pytest.param(tf.bfloat16, marks=needs_native_bfloat16),
]
LOOPS = [(tf.float32, False), (tf.bfloat16, False)]
LOOPS += [pytest.param(*x.values, True, marks=x.marks) for x in ONEDNN_DTYPES]


@pytest.mark.parametrize(("dtype", "is_single_threaded"), LOOPS)
@pytest.mark.parametrize("order", ["cw", "wc"])
@pytest.mark.parametrize("columns", [7, 2048, 8200])
def test_few_rows_equal_numpy_through_every_kernel(columns, order, dtype, is_single_threaded):
    rng, size = np.random.default_rng(0), {"r": 3, "s": 2, "w": 256, "c": columns}
    names = "rsw", order, "rsc"
    x, y = (rng.normal(size=[size[name] for name in own]) for own in names[:2])
    x, y = x.astype(dtype.as_numpy_dtype), y.astype(dtype.as_numpy_dtype)
    dims = [[mtf.Dimension(name, size[name]) for name in own] for own in names]

    def result(*values):
        program = Program(mtf.placement_mesh_impl.PlacementMeshImpl([], {}, [""]))
        return program.gather_tensor(einsum(*map(program.shard_tensor, values, dims), dims[2]))

    with tf.Graph().as_default(), tf.Session() as session:
        values = tf.placeholder_with_default(x, [None, 2, 256]), tf.constant(y)
        output = run_single_threaded(result, *values) if is_single_threaded else result(*values)
        actual = session.run(output, options=INLINE_RUN_OPTIONS)
    expected = np.einsum(f"rsw,{order}->rsc", np.float64(x), np.float64(y))
    rounding = 1e-4 if dtype == tf.float32 else 2**-7  # One bit: Eigen truncates its result.
    np.testing.assert_allclose(np.float64(actual), expected, rounding, 1e-4)


@pytest.mark.parametrize("dtype", ONEDNN_DTYPES)
@pytest.mark.parametrize("order", ["cw", "wc"])
def test_packed_weights_serve_any_number_of_rows_and_nothing_else_is_packed(order, dtype):
    rng, size = np.random.default_rng(0), {"r": 20, "w": 48, "c": 70}
    dims = [[mtf.Dimension(name, size[name]) for name in own] for own in ("rw", order, "rc")]
    stored = rng.integers(-2, 3, [size[name] for name in order])  # Exact in either type.
    with tf.Graph().as_default() as graph, tf.Session() as session:
        program = Program(mtf.placement_mesh_impl.PlacementMeshImpl([], {}, [""]))
        types = mtf.VariableDType(dtype)
        variable = create_weight(program.mesh, "w", dims[1], types, tf.constant_initializer(stored))
        program.flush()
        fed = tf.placeholder(dtype, [None, 48]), tf.placeholder(dtype, stored.shape)

        def generate_equations():
            x, y = map(program.shard_tensor, fed, dims)
            return tf.stack(
                [program.gather_tensor(einsum(x, own, dims[2])) for own in (variable, y)]
            )

        output = run_single_threaded(generate_equations, pack=True)
        assert str(graph.as_graph_def()).count('op: "_MklNativeFusedMatMul"') == 1
        session.run(tf.global_variables_initializer())
        for rows in 1, 20, 0, 3:
            x, y = rng.integers(-2, 3, [rows, 48]), rng.integers(-2, 3, stored.shape)
            actual = session.run(output, {fed[0]: x, fed[1]: y}, INLINE_RUN_OPTIONS)
            expected = [np.einsum(f"rw,{order}->rc", x, own) for own in (stored, y)]
            np.testing.assert_array_equal(np.float64(actual), expected)
