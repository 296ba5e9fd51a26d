"""The embedding in a `tf.test` case, as users write them."""

import math
from unittest import mock

import numpy as np

from mtf_embed import adaptive_softmax
from mtf_embed.compat import mtf, tf


class MockedInitializerTest(tf.test.TestCase):
    def test_values_come_from_the_patched_initializer(self):
        values = {(3, 2): [[1, 0], [0, 1], [1, 1]], (2, 1): [[1], [2]], (1, 2): [[3, 4]]}
        mesh, model = mtf.Mesh(mtf.Graph(), "mesh"), mtf.Dimension("width", 2)
        with mock.patch("tensorflow.compat.v1.random_normal_initializer") as initializer:
            initializer.return_value.side_effect = lambda shape, dtype: tf.constant(
                values[tuple(shape)], dtype
            )
            embedding = adaptive_softmax.AdaptiveSoftmaxVocabEmbedding(
                mesh,
                mtf.Dimension("words", 4),
                model,
                mtf.VariableDType(),
                "embedding",
                None,
                [{"token_count": 2}, {"token_count": 2, "embedding_size": 1}],
            )
        ids = mtf.constant(mesh, [1, 3], mtf.Shape([("time", 2)]), tf.int32)
        embedded = embedding.ids_to_embedding(ids, context=None)
        assert embedding.hidden_to_logits(embedded, mock.MagicMock(mode="train")) is embedded
        decoder = mock.MagicMock()
        decoder.loss_denominator.return_value = 2.0
        context = mock.MagicMock(shared_params={"embedding": embedding})
        loss = adaptive_softmax.adaptive_softmax_loss_fn(
            decoder, context, embedded * 0.0, ids, None
        )
        (gradient,) = mtf.gradients([loss], [embedded])
        impl = mtf.placement_mesh_impl.PlacementMeshImpl([], {}, [""])
        lowering = mtf.Lowering(mesh.graph, {mesh: impl})
        self.assertAllClose(lowering.export_to_tf_tensor(embedded), [[0, 1], [6, 8]])
        self.assertAllClose(lowering.export_to_tf_tensor(loss), (math.log(3) + math.log(6)) / 2)
        self.assertAllClose(lowering.export_to_tf_tensor(gradient), np.zeros([2, 2]))
