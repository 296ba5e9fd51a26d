import numpy as np

from mtf_embed.compat import tf
from mtf_embed.ops.routing import RowSelection


def test_bucketed_rows_have_few_sizes_and_ignore_padding():
    rng, sizes = np.random.default_rng(0), set()
    x = np.float32(rng.normal(size=[300, 2]))
    with tf.Graph().as_default(), tf.Session() as session:
        selected, values = tf.placeholder(tf.bool, [300]), tf.constant(x)
        rows = RowSelection(selected).select_bucketed()
        total = rows.scatter_add_rows(tf.zeros_like(values), tf.exp(rows.gather_rows(values)))
        fetches = tf.size(rows.index), total, *tf.gradients(total, values)
        fetches = list(map(tf.convert_to_tensor, fetches))
        for count in range(301):
            mask = rng.permutation(300) < count
            size, *results = session.run(fetches, {selected: mask})
            assert count <= size <= count * 9 / 8
            np.testing.assert_allclose(results, [np.exp(x) * mask[:, None]] * 2, 1e-6)
            sizes.add(size)
    assert len(sizes) <= 51
