import logging
import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mtf_embed import adaptive_softmax
from mtf_embed.compat import mtf, tf
from mtf_embed.ops import cross_entropy
from tests import reference

THREE = [{"token_count": 3}, {"token_count": 3}, {"token_count": 2, "embedding_size": 2}]


class EmbeddingFixture:
    """The embedding as users test it: in a plain graph, with mocks for the model."""

    def __init__(self, clusters=THREE, width=4, dtype=tf.float32, mesh=("", ""), **options):
        self.tf_graph, self.mesh = tf.Graph(), mtf.Mesh(mtf.Graph(), "mesh")
        self.tf_graph.seed = 1
        self.vocab = mtf.Dimension(
            "vocab", options.pop("size", 0) or sum(c["token_count"] for c in clusters)
        )
        self.width, self.count, self._mesh = mtf.Dimension("model", width), len(clusters), mesh
        self.dtype = dtype
        with self.tf_graph.as_default():
            self.embedding = adaptive_softmax.AdaptiveSoftmaxVocabEmbedding(
                self.mesh,
                self.vocab,
                self.width,
                mtf.VariableDType(activation_dtype=dtype),
                "embedding",
                None,
                clusters,
                **options,
            )
        self.context = mock.MagicMock(shared_params={"embedding": self.embedding}, mesh=self.mesh)

    def import_tensor(self, value, *last, dtype=None):
        value = np.asarray(value)
        rank = value.ndim - len(last)
        dims = map(mtf.Dimension, ["batch", "length"][-rank:], value.shape)
        dtype = dtype or (self.dtype if last else tf.int32)
        with self.tf_graph.as_default():
            return mtf.import_tf_tensor(self.mesh, tf.cast(value, dtype), mtf.Shape([*dims, *last]))

    def make_hidden(self, targets, scale=1.0):
        shape = [*np.shape(targets), self.width.size]
        return np.random.default_rng(0).normal(0, scale, shape).astype(np.float32)

    def loss(self, logits, targets, **settings):
        decoder = mock.MagicMock(**settings)
        decoder.loss_denominator.return_value = 1.0
        with self.tf_graph.as_default():
            return adaptive_softmax.adaptive_softmax_loss_fn(
                decoder, self.context, logits, self.import_tensor(targets), None
            )

    def run(self, *outputs, trace=None):
        """Also sets `weights` and `vectors`, for the reference."""
        size = mtf.convert_to_shape(self._mesh[0]).size
        variables = self.mesh.graph.trainable_variables[:]
        with self.tf_graph.as_default(), tf.Session() as session:
            impl = mtf.placement_mesh_impl.PlacementMeshImpl(*self._mesh, [""] * size)
            lowering = mtf.Lowering(self.mesh.graph, {self.mesh: impl})
            session.run(tf.global_variables_initializer())
            session.run(lowering.copy_masters_to_slices())
            self.weights = reference.tensors(
                session.run({v.name: v.get_master() for v in variables})
            )
            self.vectors = reference.get_cluster_vectors(self.weights, "embedding", self.count)
            return session.run(
                [tf.cast(lowering.export_to_tf_tensor(x), tf.float32) for x in outputs],
                options=trace and tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE),
                run_metadata=trace,
            )

    def check_gradients(self, scalar, source, source_value, compute_expected, tolerance=1e-4):
        tables = [v.value for v in self.mesh.graph.trainable_variables]
        with self.tf_graph.as_default():
            gradients = mtf.gradients([scalar], [source, *tables])
        value, *gradients = self.run(scalar, *gradients)
        leaf = torch.tensor(source_value, dtype=torch.float64, requires_grad=True)
        expected = compute_expected(leaf)
        np.testing.assert_allclose(value, expected.item(), tolerance, tolerance)
        leaves = [leaf, *self.weights.values()]
        expected_values = torch.autograd.grad(expected, leaves, materialize_grads=True)
        for actual, expected_gradient in zip(gradients, expected_values, strict=True):
            np.testing.assert_allclose(actual, expected_gradient, tolerance, tolerance)
        return gradients

    def check_loss(self, targets, scored=None, **settings):
        targets = np.array(targets)
        hidden = self.make_hidden(targets)
        source = self.import_tensor(hidden, self.width)
        return self.check_gradients(
            self.loss(source, targets, **settings),
            source,
            hidden,
            lambda leaf: reference.compute_summed_loss(
                self.vectors,
                leaf,
                targets if scored is None else np.array(scored),
                settings.get("label_smoothing", 0.0),
                settings.get("z_loss", 0.0),
            ),
        )


cluster_lists = st.lists(
    st.fixed_dictionaries({"token_count": st.integers(2, 9), "embedding_size": st.integers(1, 6)}),
    min_size=1,
    max_size=4,
)
MESHES = [
    ("", ""),
    ("x:2", "vocab:x"),
    ("x:4", "vocab:x"),
    ("x:2", "length:x"),
    ("x:2,y:3", "batch:x,vocab:y"),
]


@given(
    cluster_lists,
    st.sampled_from([0, 0.1]),
    st.sampled_from([0, 0.01]),
    st.sampled_from(MESHES),
    st.data(),
)
def test_loss_and_gradients_equal_a_dense_reference(clusters, smoothing, z_loss, mesh, data):
    case = EmbeddingFixture(clusters, mesh=mesh)
    targets = data.draw(st.lists(st.integers(-2, case.vocab.size - 1), min_size=12, max_size=12))
    case.check_loss(np.reshape(targets, [2, 6]), label_smoothing=smoothing, z_loss=z_loss)


@pytest.mark.parametrize("mesh", MESHES)
def test_many_compiled_blocks_give_the_same_loss(mesh, monkeypatch):
    monkeypatch.setattr(cross_entropy, "BLOCK_BYTES", 1)
    monkeypatch.setattr(cross_entropy, "MIN_BLOCK_TOKENS", 1)
    monkeypatch.setattr(cross_entropy, "_MIN_COMPILED_ELEMENTS", 1)
    EmbeddingFixture(mesh=mesh).check_loss(
        np.random.default_rng(0).integers(0, 8, [2, 50]), z_loss=0.01
    )


@given(cluster_lists, st.sampled_from(MESHES))
def test_lookup_and_log_probs_equal_the_reference(clusters, mesh):
    case = EmbeddingFixture(
        clusters,
        mesh=mesh,
        vocab_divisor=12,
        size=-(-sum(c["token_count"] for c in clusters) // 12) * 12,
    )
    size = case.embedding.clusters[-1].stop
    ids = np.resize(np.arange(-1, size + 3), [2, 22])
    hidden, targets = case.make_hidden(ids), np.minimum(ids, size - 1)
    source = case.import_tensor(hidden, case.width)
    embedded, scores, picked = case.run(
        case.embedding.ids_to_embedding(case.import_tensor(ids), None),
        case.embedding.hidden_to_logits(source, case.context),
        case.embedding.target_log_probs(source, case.import_tensor(targets)),
    )
    table = reference.get_input_table(case.vectors).detach().numpy()
    is_known = ((ids >= 0) & (ids < size))[..., None]
    np.testing.assert_allclose(embedded, table[ids % size] * is_known, atol=1e-5)
    expected = reference.log_probs(case.vectors, torch.tensor(hidden).double()).detach().numpy()
    np.testing.assert_allclose(scores[..., :size], expected, atol=1e-5)
    assert np.exp(scores[..., size:]).sum() == 0
    expected_values = np.take_along_axis(expected, targets[..., None], -1)[..., 0] * (targets > 0)
    np.testing.assert_allclose(picked, expected_values, atol=1e-5)


@pytest.mark.parametrize("mesh", MESHES[:4])
def test_distributions_embed_to_their_expected_vector(mesh):
    case = EmbeddingFixture(mesh=mesh)
    probs = np.random.default_rng(0).dirichlet(np.ones(8), [2, 4]).astype(np.float32)
    source = case.import_tensor(probs, case.vocab)
    case.check_gradients(
        mtf.reduce_sum(mtf.square(case.embedding.probs_to_embedding(source, None))),
        source,
        probs,
        lambda leaf: (leaf @ reference.get_input_table(case.vectors)).square().sum(),
    )


def test_padding_does_not_change_the_loss():
    case = EmbeddingFixture()
    hidden = case.make_hidden([2, 5, 7, 0, 0])
    hidden[3:] = np.nan
    short, padded = case.run(
        case.loss(case.import_tensor(hidden[:3], case.width), [2, 5, 7]),
        case.loss(case.import_tensor(hidden, case.width), [2, 5, 7, 0, 0]),
    )
    assert short == pytest.approx(padded) and short > 0


def test_all_padding_gives_zero_loss_and_gradients():
    assert not any(np.any(gradient) for gradient in EmbeddingFixture().check_loss([0, 0, 0]))


@pytest.mark.parametrize(("target", "table"), [(3, 2), (4, 2), (6, 3), (7, 3)])
def test_every_tail_id_has_a_tail_term(target, table):
    assert np.any(EmbeddingFixture().check_loss([target])[table])


def test_one_cluster_is_ordinary_cross_entropy():
    case, targets = EmbeddingFixture([{"token_count": 8}]), [2, 5, 7]
    hidden = case.make_hidden(targets)
    (loss,) = case.run(case.loss(case.import_tensor(hidden, case.width), targets))
    logits = torch.tensor(hidden).double() @ case.weights["embedding_0"].T / 2
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="sum")
    assert loss == pytest.approx(expected.item(), rel=1e-5)


def test_twelve_clusters_with_a_narrow_second():
    clusters = [{"token_count": 2, "embedding_size": 2 if i == 1 else 4} for i in range(12)]
    EmbeddingFixture(clusters).check_loss(range(24))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"token_count": 3}, "sum to 9"),
        ({"token_count": 0}, "token_count"),
        ({"token_count": -2}, "token_count"),
        ({"embedding_size": 0}, "embedding_size"),
        ({"length_projection_factor": 0}, "length_projection_factor"),
        ({"length_projection_factor": 1.1}, "length_projection_factor"),
        ({"embeding_size": 2}, "embeding_size"),
    ],
)
def test_invalid_clusters_are_refused_by_name(change, named):
    with pytest.raises(ValueError, match=named):
        EmbeddingFixture([*THREE[:2], THREE[2] | change], size=8)


def test_factor_on_the_head_is_reported(caplog):
    with caplog.at_level(logging.WARNING):
        EmbeddingFixture([THREE[0] | {"length_projection_factor": 0.5}, *THREE[1:]]).check_loss(
            [1, 2, 1, 2]
        )
    assert "no effect on the head" in caplog.text


def make_clusters_with_factor(factor):
    return [*THREE[:2], THREE[2] | {"length_projection_factor": factor}]


@pytest.mark.parametrize("mesh", [("", ""), ("x:2", "length:x")])
def test_factor_drops_only_the_late_tail_terms(mesh):
    case = EmbeddingFixture(make_clusters_with_factor(0.1), mesh=mesh)
    targets = np.array([2, 4, 4, 6, 2, 5, 7, 5, 2, 1, 6, 7, 0, 0, 3, 2])
    hidden = case.make_hidden(targets)
    weights = case.import_tensor(targets > 0, dtype=tf.float32)
    operands = case.import_tensor(hidden, case.width), case.import_tensor(targets), weights
    with case.tf_graph.as_default():
        loss, dropped = case.run(*case.embedding.compute_loss(*operands, case.context))
    hidden = torch.tensor(hidden).double()
    tail = (hidden @ case.vectors[2].T / 2).log_softmax(-1)
    expected = (
        reference.compute_summed_loss(case.vectors, hidden, targets) + tail[10, 0] + tail[11, 1]
    )
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert dropped == 2


@pytest.mark.parametrize("factor", [0.25, 0.99, 1])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_without_overflow_training_equals_evaluation(factor, smoothing):
    case, targets = (
        EmbeddingFixture(make_clusters_with_factor(factor)),
        [2, 4, 4, 6, 2, 5, 7, 5, 2, 1, 6, 7, 0, -3, 3, 2],
    )
    hidden = case.import_tensor(case.make_hidden(targets), case.width)
    logits = [hidden, case.embedding.hidden_to_logits(hidden, case.context)]
    training, evaluation = case.run(
        *(case.loss(x, targets, label_smoothing=smoothing) for x in logits)
    )
    assert training == pytest.approx(evaluation, rel=1e-5)


def test_loss_on_targets_only_skips_each_input():
    EmbeddingFixture().check_loss(
        [4, 7, 1, 5, 6, 1, 3, 1, 2, 1], [0, 0, 0, 5, 6, 1, 0, 0, 2, 1], loss_on_targets_only=True
    )


def test_bfloat16_is_close_and_normalized():
    clusters = [{"token_count": 300}, {"token_count": 700, "embedding_size": 8}]
    targets = np.random.default_rng(0).integers(1, 1000, [8, 512])
    results = []
    for dtype in tf.float32, tf.bfloat16:
        case = EmbeddingFixture(clusters, 16, dtype)
        hidden = case.import_tensor(case.make_hidden(targets, scale=4.0), case.width)
        results.append(case.run(case.loss(hidden, targets), case.embedding.log_probs(hidden)))
    (exact, _), (rounded, log_probs) = results
    assert exact / targets.size > 19
    assert rounded == pytest.approx(exact, rel=2**-7)
    np.testing.assert_allclose(np.exp(log_probs).sum(-1), 1, atol=1e-4)


def test_tail_dropout_touches_the_tails_in_training_only():
    def losses(rate, mode):
        case = EmbeddingFixture(tail_dropout_rate=rate)
        case.context.mode = mode
        hidden = case.import_tensor(case.make_hidden(range(8)), case.width)
        return case.run(case.loss(hidden, [1, 2] * 4), case.loss(hidden, [4, 7] * 4))

    plain, dropped = losses(0.0, "train"), losses(0.5, "train")
    assert dropped[0] == plain[0] and abs(dropped[1] - plain[1]) > 1e-3
    assert losses(0.5, "eval") == plain


def test_target_outside_the_vocabulary_is_an_error():
    with pytest.raises(tf.errors.InvalidArgumentError, match="outside the 8 ids"):
        EmbeddingFixture().check_loss([2, 8])


def test_batch_and_vocabulary_on_one_axis_are_refused():
    with pytest.raises(ValueError, match="'batch' and 'vocab'"):
        EmbeddingFixture(mesh=("x:2", "batch:x,vocab:x")).check_loss([[2], [5]])


@pytest.mark.parametrize("is_blocked", [True, False])
def test_no_tokens_by_vocabulary_tensor_is_allocated(is_blocked, monkeypatch):
    """Sizes are read from a trace of the run, since a block's shape is dynamic."""
    monkeypatch.setattr(cross_entropy, "BLOCK_BYTES", 2**22 if is_blocked else 2**40)
    case = EmbeddingFixture([{"token_count": 300}, {"token_count": 20_000, "embedding_size": 2}])
    targets = np.random.default_rng(0).integers(1, 20_300, [4, 512])
    loss = case.loss(case.embedding.ids_to_embedding(case.import_tensor(targets), None), targets)
    trace = tf.RunMetadata()
    with case.tf_graph.as_default():
        tables = [v.value for v in case.mesh.graph.trainable_variables]
        case.run(*mtf.gradients([loss], tables), trace=trace)
    sizes = [
        math.prod(dim.size for dim in output.tensor_description.shape.dim)
        for device in trace.step_stats.dev_stats
        for node in device.node_stats
        for output in node.output
    ]
    assert "OneHot" not in str(case.tf_graph.as_graph_def())
    assert (max(sizes) <= 20_000 * cross_entropy.MIN_BLOCK_TOKENS) == is_blocked
