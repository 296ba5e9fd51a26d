"""The adaptive softmax's loss, forward and backward, beside PyTorch's and upstream's."""

import argparse
import functools
import types

import numpy as np

from tools.benchmarks.shapes import (
    CLUSTERS,
    D_MODEL,
    MODEL,
    VOCABULARY,
    make_tables,
    sample_zipf_ids,
)
from tools.benchmarks.timing import Workload, check_target, reset_peak_memory, run_benchmark
from tools.benchmarks.upstream import import_upstream_module

ROWS, LENGTH = 8, 256


def _make_inputs(rows: int) -> tuple[np.ndarray, np.ndarray]:
    hidden = np.random.default_rng(2).standard_normal([rows, LENGTH, D_MODEL], np.float32)
    return hidden, sample_zipf_ids([rows, LENGTH])


def set_up_mesh_tensorflow(dtype: str, rows: int, upstream: bool = False) -> Workload:
    from mtf_embed import adaptive_softmax
    from mtf_embed.compat import mtf, tf

    module = import_upstream_module("adaptive_softmax") if upstream else adaptive_softmax
    (hidden, targets), weights = _make_inputs(rows), make_tables()
    hidden = hidden.astype(tf.as_dtype(dtype).as_numpy_dtype)
    with tf.Graph().as_default():
        mesh, width = mtf.Mesh(mtf.Graph(), "mesh"), mtf.Dimension("d_model", D_MODEL)
        vocab, types_ = (
            mtf.Dimension("vocab", VOCABULARY),
            mtf.VariableDType(activation_dtype=tf.as_dtype(dtype)),
        )
        embedding = module.AdaptiveSoftmaxVocabEmbedding(
            mesh, vocab, width, types_, "embedding", None, CLUSTERS
        )
        tokens = mtf.Shape([("batch", rows), ("length", LENGTH)])
        states = mtf.get_variable(
            mesh, "hidden", tokens + width, tf.as_dtype(dtype), initializer=tf.zeros_initializer()
        )
        decoder = types.SimpleNamespace(z_loss=0.0, loss_denominator=lambda *_: float(targets.size))
        context = types.SimpleNamespace(
            shared_params={"embedding": embedding},
            num_microbatches=1,
            activation_dtype=states.dtype,
            mode="train",
        )
        # Fed, so that TensorFlow can't do the routing ahead of time.
        ids = tf.placeholder(tf.int32, targets.shape)
        loss = module.adaptive_softmax_loss_fn(
            decoder, context, states, mtf.import_tf_tensor(mesh, ids, tokens), vocab
        )
        gradients = mtf.gradients([loss], [v.value for v in mesh.graph.trainable_variables])
        lowering = mtf.Lowering(
            mesh.graph, {mesh: mtf.placement_mesh_impl.PlacementMeshImpl([], {}, [""])}
        )
        corners = [tf.reshape(lowering.export_to_tf_tensor(x), [-1])[0] for x in [loss, *gradients]]
        values = weights | {"hidden": hidden}
        reset_peak_memory(2 * sum(value.nbytes for value in values.values()))
        session = tf.Session()
        for variable in tf.global_variables():
            session.run(
                variable.initializer, {variable.initializer.inputs[1]: values[variable.op.name]}
            )
    return lambda: (values, float(session.run(corners, {ids: targets})[0]))[1]


def set_up_pytorch(dtype: str, rows: int, compiled: bool = False) -> Workload:
    import torch

    from tools.benchmarks.torch_decoder import make_adaptive_softmax

    hidden, targets = _make_inputs(rows)
    softmax = make_adaptive_softmax(MODEL | {"activation_dtype": dtype}, make_tables())
    states = torch.from_numpy(hidden).flatten(0, 1).to(getattr(torch, dtype)).requires_grad_()
    ids, leaves = torch.from_numpy(targets).flatten().long(), [states, *softmax.parameters()]
    forward = torch.compile(softmax) if compiled else softmax
    reset_peak_memory(sum(x.nbytes for x in leaves))

    def run_workload() -> float:
        loss = forward(states, ids).loss
        torch.autograd.grad(loss, leaves)
        return loss.item()

    return run_workload


def main(options: argparse.Namespace) -> None:
    ours = functools.partial(set_up_mesh_tensorflow, options.dtype)
    implementations = {
        "mtf_embed": functools.partial(ours, ROWS),
        "PyTorch": functools.partial(set_up_pytorch, options.dtype, ROWS),
        "PyTorch, compiled": functools.partial(set_up_pytorch, options.dtype, ROWS, compiled=True),
        "upstream": functools.partial(ours, ROWS, upstream=True),
        "mtf_embed, 10x the tokens": functools.partial(ours, 10 * ROWS),
    }
    title = f"Loss and gradients of {ROWS} x {LENGTH} tokens, {options.dtype}"
    own, eager, compiled, upstream, large = run_benchmark(
        title, implementations, options.rounds
    ).values()
    expected = 2 if options.dtype == "bfloat16" else 1.4
    check_target("Speed over PyTorch", min(eager.seconds, compiled.seconds) / own.seconds, expected)
    check_target("Speed over upstream", upstream.seconds / own.seconds, 7)
    check_target(
        "MB above weights, inputs and gradients", max(own.megabytes, large.megabytes), at_most=500
    )
