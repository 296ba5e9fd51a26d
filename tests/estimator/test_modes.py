"""Every mode of upstream's estimator, with microbatches and a sharded vocabulary."""

from unittest import mock

import numpy as np
import pytest

import mtf_embed
from mtf_embed.compat import tf
from mtf_embed.ops import fusion
from tests import corpora
from tests.estimator import task

STEPS = 300
SPLIT = {
    "utils.run.mesh_shape": "model:2",
    "utils.run.mesh_devices": ["cpu:0"] * 2,
    "utils.serialize_num_microbatches.tokens_per_microbatch_per_replica": 256,
    "local_attention_window_size": 8,
    "utils.run.train_steps": STEPS,
    "utils.run.eval_checkpoint_step": -1,
}


@pytest.fixture(scope="module", autouse=True)
def fuse_small_tensors():
    """The model is narrow, so that it trains in seconds. Its layers take a wide one's path."""
    with mock.patch.object(fusion, "MIN_FUSED_ELEMENTS", 2**9):
        yield


def format_layers(*names):
    kinds = (f"@{x}/mtf_embed.{'FeedForward' if x == 'drd' else 'Attention'}" for x in names)
    return f"[{', '.join(kinds)}]"


class EveryMode:
    def run(self, directory, *files, **values):
        values = SPLIT | {name.replace("__", "."): value for name, value in values.items()}
        task.run(directory, self.name, [*files, "t5/layers.gin"], self.bindings, values)

    @pytest.fixture(scope="class")
    def directory(self, tmp_path_factory):
        directory = tmp_path_factory.mktemp("estimator")
        self.run(directory)
        return directory

    @pytest.fixture(scope="class")
    def expected(self, directory):
        model_dir = mtf_embed.import_estimator(directory, directory / "ours", task.VOCABULARY_FILE)
        model = mtf_embed.load(model_dir, activation_dtype="float32")
        return [x["token_log_probs"] for x in model.score(task.LINES[self.name]["test"])]

    def test_scores_equal_those_of_the_imported_model(self, directory, expected):
        scores = task.score(directory, self.name, ["t5/layers.gin"], self.bindings, SPLIT)
        assert scores == pytest.approx([sum(x[self.scored]) for x in expected], 1e-5)

    def test_perplexity_eval(self, directory, expected):
        self.run(
            directory,
            "perplexity_eval.gin",
            run__dataset_split="test",
            run__perplexity_eval_steps=1,
        )
        (events,) = directory.glob("eval_*test*/events*")
        values = [
            v for event in tf.train.summary_iterator(str(events)) for v in event.summary.value
        ]
        (actual,) = (v.simple_value for v in values if v.tag == "neg_log_perplexity")
        assert actual == pytest.approx(np.concatenate(expected).mean(), 1e-5)

    def infer(self, directory, prompts, **values):
        files = {
            "decode_from_file__input_filename": str(corpora.write(directory / "inputs", prompts)),
            "decode_from_file__output_filename": str(directory / "outputs"),
        }
        self.run(directory, run__mode="infer", **files, **values)
        return (directory / f"outputs-{STEPS}").read_text("utf-8").splitlines()

    def test_greedy_inference(self, directory):
        assert self.infer(directory, self.prompts, **self.greedy) == self.outputs

    def serve(self, directory, mode, inputs, **values):
        self.run(directory, run__mode=mode, run__export_path=str(directory / mode), **values)
        (path,) = (directory / mode).iterdir()
        with tf.Session(graph=tf.Graph()) as session:
            signature = tf.saved_model.load(session, ["serve"], str(path)).signature_def[
                "serving_default"
            ]
            feeds = {signature.inputs[name].name: value for name, value in inputs.items()}
            return session.run({name: x.name for name, x in signature.outputs.items()}, feeds)


class TestEncoderDecoder(EveryMode):
    name, scored = "pairs", slice(None)
    bindings = (
        f"encoder/make_layer_stack.layers = {format_layers('local_att', 'compressed_att', 'drd')}",
    )
    prompts, outputs = ["one two", "five"], ["eins zwei", "fünf"]
    greedy = {"Bitransformer__decode__temperature": 0.0}

    def test_beam_search(self, directory):
        assert (
            self.infer(directory, self.prompts, Bitransformer__decode__beam_size=3) == self.outputs
        )

    def test_export(self, directory):
        outputs = self.serve(directory, "export_infer", {"inputs": self.prompts}, **self.greedy)
        assert [x.decode() for x in outputs["outputs"]] == self.outputs

    def test_eval(self, directory):
        self.run(directory, "eval.gin", run__dataset_split="validation", **self.greedy)
        assert task.RESULTS["accuracy"] == 1


class TestLanguageModel(EveryMode):
    name, scored = "sentences", slice(-1)  # Upstream scores no end token here.
    bindings = (
        f"make_layer_stack.layers = {format_layers('local_att', 'compressed_att', 'att', 'drd')}",
    )
    prompts, outputs = ["the old cat", "the young dog"], ["meows.", "barks."]
    greedy = {"Unitransformer__sample_autoregressive__temperature": 0.0}

    def test_padding_ids_are_never_generated(self, directory):
        # In text, a padding id can't be told from the unknown piece, which may be drawn.
        def spell_ids(_, ids):
            return tf.strings.reduce_join(tf.as_string(ids), -1, separator=" ")

        with mock.patch.object(type(task.VOCABULARY), "decode_tf", spell_ids):
            outputs = self.infer(
                directory,
                self.prompts * 150,
                Unitransformer__sample_autoregressive__temperature=1e3,
            )
        # Of 8,000 even draws, about 7 would be among the 28 padding ids.
        ids = set(map(int, " ".join(outputs).split()))
        assert len(ids) > 6000
        assert len(task.PIECES) - 100 < max(ids) < len(task.PIECES)

    def test_export(self, directory, expected):
        outputs = self.serve(directory, "export_score", {"targets": task.LINES[self.name]["test"]})
        np.testing.assert_allclose(outputs["scores"][:3], list(map(sum, expected)), 1e-5)
