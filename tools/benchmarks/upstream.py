"""Upstream's own transformer, as a peer."""

import importlib
import pathlib
import sys
import types
from typing import Any

import numpy as np

from tools.benchmarks.timing import Workload


def import_upstream_module(name: str) -> Any:
    """The `transformer` package imports Estimator, which these modules of it don't need."""
    from mtf_embed.compat import mtf

    package = types.ModuleType("mesh_tensorflow.transformer")
    package.__path__ = [str(pathlib.Path(mtf.__file__).parent / "transformer")]
    sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(f"{package.__name__}.{name}")


def set_up_training_step(settings: dict[str, Any], targets: np.ndarray) -> Workload:
    """A language model of `att` and `drd`, with upstream's adaptive softmax."""
    from mtf_embed.compat import mtf, tf

    transformer, layers = map(import_upstream_module, ["transformer", "transformer_layers"])
    softmax = import_upstream_module("adaptive_softmax")
    kinds = {
        "att": lambda: layers.SelfAttention(settings["num_heads"], key_value_size=settings["d_kv"]),
        "drd": lambda: layers.DenseReluDense(settings["d_ff"]),
    }
    sublayers = [transformer.sublayer_rms_norm, transformer.sublayer_call_layer]
    stack = transformer.LayerStack(
        [kinds[kind]() for kind in settings["decoder_layers"]],
        sublayers_initial=[],
        sublayers_per_layer=[*sublayers, transformer.sublayer_residual],
        sublayers_final=sublayers[:1],
    )
    size, clusters = sum(x["token_count"] for x in settings["clusters"]), settings["clusters"]
    model = transformer.Unitransformer(
        stack,
        d_model=settings["d_model"],
        input_vocab_size=size,
        output_vocab_size=size,
        max_length=targets.shape[1],
        shared_embedding_and_softmax_weights=True,
        z_loss=0.0,
        vocab_divisor=1,
        autoregressive=True,
        loss_fn=softmax.adaptive_softmax_loss_fn,
    )
    with tf.Graph().as_default():
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        dtype = mtf.VariableDType(activation_dtype=tf.as_dtype(settings["activation_dtype"]))
        embedding = softmax.AdaptiveSoftmaxVocabEmbedding(
            mesh, model.input_vocab_dim, model.model_dim, dtype, "embedding", None, clusters
        )
        fed = tf.placeholder(tf.int32, targets.shape)
        shape = mtf.Shape(list(zip(["batch", "length"], targets.shape, strict=True)))
        ids = mtf.import_tf_tensor(mesh, fed, shape)
        _, loss = model.call_simple(
            transformer.autoregressive_inputs(ids),
            ids,
            compute_loss=True,
            variable_dtype=dtype,
            shared_params={"embedding": embedding},
        )
        weights = mesh.graph.trainable_variables
        gradients = mtf.gradients([loss], [weight.value for weight in weights])
        optimizer = mtf.optimize.AdamWeightDecayOptimizer(settings["learning_rate"])
        updates = optimizer.apply_grads(gradients, weights)
        one_device = mtf.placement_mesh_impl.PlacementMeshImpl([], {}, [""])
        lowering = mtf.Lowering(mesh.graph, {mesh: one_device})
        fetches = [lowering.export_to_tf_tensor(loss), *map(lowering.lowered_operation, updates)]
        session = tf.Session()
        session.run(tf.global_variables_initializer())
    return lambda: float(session.run(fetches, {fed: targets})[0])
