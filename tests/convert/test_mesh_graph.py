import numpy as np
import pytest

import mtf_embed
from mtf_embed.compat import mtf, tf


def test_chained_models_have_their_weights(create_random_model):
    directories = [create_random_model(), create_random_model(seed=1, decoder_layers=["drd"])]
    with tf.Graph().as_default(), tf.Session() as session:
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        first, second = mtf_embed.load_transformers(mesh, directories)
        shape = mtf.Shape([("batch", 1), ("length", 3)])
        inputs, targets = (mtf.constant(mesh, [x], shape, tf.int32) for x in ([1, 3, 9], [3, 9, 1]))
        outputs = [
            x.target_log_probs({"inputs": inputs, "targets": targets}) for x in (first, second)
        ]
        log_probs = first.softmax.log_probs(first.read({"inputs": inputs}, "eval")[0])
        loss = second.loss(
            {"inputs": mtf.exp(log_probs), "targets": targets}, mtf.constant(mesh, 3)
        )
        outputs += mtf.gradients([loss], [mesh.graph.trainable_variables[0].value])
        impl = mtf.placement_mesh_impl.PlacementMeshImpl("x:2", "vocab:x", [""] * 2)
        lowering = mtf.Lowering(mesh.graph, {mesh: impl})
        session.run(tf.global_variables_initializer())
        session.run(lowering.copy_masters_to_slices())
        *actual, gradient = session.run(list(map(lowering.export_to_tf_tensor, outputs)))
    for directory, values in zip(directories, actual, strict=True):
        np.testing.assert_allclose(
            values[0], mtf_embed.load(directory).score(["a g"])[0]["token_log_probs"], atol=1e-5
        )
    assert np.any(gradient)


def test_mismatched_vocabularies_are_refused(language_model_dir, translator_dir):
    with pytest.raises(mtf_embed.UsageError, match="different vocabularies"):
        mtf_embed.load_transformers(
            mtf.Mesh(mtf.Graph(), "mesh"), [language_model_dir, translator_dir]
        )
