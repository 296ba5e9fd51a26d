"""Trains two chained models from the second one's loss alone: python -m tools.chained_models

The first rewrites a row of ids as sampled tokens. The second sees only those and must restore the
row, so the first can only learn through the straight-through gradient.
"""

import numpy as np

import mtf_embed
from mtf_embed.compat import mtf, tf

CONFIG = mtf_embed.Config(
    d_model=32,
    d_ff=64,
    num_heads=2,
    d_kv=16,
    decoder_layers=["att", "drd"],
    clusters=[{"token_count": 8}, {"token_count": 8, "embedding_size": 16}],
    tie_embeddings=False,
    dropout_rate=0.0,
)
BATCH, LENGTH = mtf.Dimension("batch", 32), mtf.Dimension("length", 8)


def build_chained_loss(ids: mtf.Tensor, seed: mtf.Tensor) -> mtf.Tensor:
    models = {}
    for name in "first", "second":
        with tf.variable_scope(name):
            layers = mtf_embed.Layers(CONFIG)
            models[name] = mtf_embed.Transformer(layers, ids.mesh, mtf.VariableDType())
    hidden, _ = models["first"].read({"inputs": ids}, "train")
    sample = mtf_embed.gumbel_softmax(models["first"].softmax.log_probs(hidden), seed)
    tokens = mtf.constant(ids.mesh, BATCH.size * LENGTH.size)
    return models["second"].loss({"inputs": sample, "targets": ids}, tokens)


def train(steps: int) -> tuple[list[float], dict[str, float]]:
    """Returns each step's loss, and the change in each of the first model's weights."""
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        ids = tf.placeholder(tf.int32, [BATCH.size, LENGTH.size])
        step = tf.placeholder(tf.int32, [])
        loss = build_chained_loss(
            mtf.import_tf_tensor(mesh, ids, [BATCH, LENGTH]), mtf.import_tf_tensor(mesh, step, [])
        )
        weights = mesh.graph.trainable_variables
        gradients = mtf.gradients([loss], [weight.value for weight in weights])
        updates = mtf.optimize.AdamWeightDecayOptimizer(0.002).apply_grads(gradients, weights)
        one_device = mtf.placement_mesh_impl.PlacementMeshImpl([], {}, [""])
        lowering = mtf.Lowering(mesh.graph, {mesh: one_device})
        fetches = [lowering.export_to_tf_tensor(loss), *map(lowering.lowered_operation, updates)]

        session.run(tf.global_variables_initializer())
        first = {x.op.name: x for x in tf.trainable_variables("first")}
        before, rng = session.run(first), np.random.default_rng(0)
        losses = [
            float(session.run(fetches, {ids: rng.integers(1, 16, ids.shape), step: number})[0])
            for number in range(steps)
        ]
        after = session.run(first)
    return losses, {name: float(np.abs(after[name] - before[name]).max()) for name in first}


if __name__ == "__main__":
    losses, weight_changes = train(600)
    print(f"Loss: {losses[0]:.2f} at first, {np.mean(losses[-20:]):.2f} at last.")
    print(f"Guessing gives {np.log(15):.2f}. Largest change: {max(weight_changes.values()):.2f}.")
