"""Two small seqio tasks, "pairs" and "sentences", and a way to run upstream's estimator on them."""

import functools
import pathlib
import tempfile

import mtf_embed.t5  # noqa: F401  # isort: skip

import gin
import seqio
import t5.models.mesh_transformer
import tensorflow_datasets as tfds
from mesh_tensorflow.transformer import utils
from sentencepiece import sentencepiece_model_pb2

from mtf_embed.compat import tf
from mtf_embed.data.pieces import PieceVocabulary
from tests import corpora

tf.disable_v2_behavior()  # As t5's command does, which changes how loops are built.
tfds.core.utils.gcs_utils._is_gcs_disabled = True
# Upstream has no setting for the seed of its initial weights.
utils.tpu_config.RunConfig = functools.partial(utils.tpu_config.RunConfig, tf_random_seed=0)
for _module in utils, t5.models.mesh_transformer:
    gin.add_config_file_search_path(str(pathlib.Path(_module.__file__).parent / "gin"))

_folder = tempfile.TemporaryDirectory()
_trained = PieceVocabulary.train(corpora.make_pairs(200) + corpora.make_sentences(200), 60)
_model = sentencepiece_model_pb2.ModelProto.FromString(_trained.serialize())
# At T5's size, the loss and the layers take the paths that real runs take. It needs padding.
for _index in range(len(_model.pieces), 32_100):
    _model.pieces.add(piece=f"▁w{_index}", score=-20)
PIECES = PieceVocabulary(_model.SerializeToString())
VOCABULARY_FILE = pathlib.Path(_folder.name, "pieces.model")
VOCABULARY_FILE.write_bytes(PIECES.serialize())
VOCABULARY = seqio.SentencePieceVocabulary(str(VOCABULARY_FILE))
CLUSTERS = [{"token_count": 9}, {"token_count": len(PIECES) - 9, "embedding_size": 16}]
LINES = {
    "pairs": {"train": corpora.make_pairs(600), "validation": corpora.make_pairs(8, seed=1)},
    "my_task": {"train": corpora.make_pairs(600)},
    "sentences": {
        "train": corpora.make_sentences(600),
        "validation": corpora.make_sentences(8, seed=1),
    },
}
# Unlikely lines, whose scores are far from zero.
LINES["pairs"]["test"] = ["one two\tdrei", "five\tfünf eins vier", "four three two\tzwei zwei"]
LINES["sentences"]["test"] = ["the cat old barks.", "young young dog the owl hums meows.", "the."]
SETTINGS = {
    "num_layers": 1,
    "d_model": 32,
    "d_ff": 64,
    "num_heads": 2,
    "d_kv": 16,
    "dropout_rate": 0.0,
    "clusters": CLUSTERS,
    "utils.run.sequence_length": 32,
    "utils.run.batch_size": 16,
    "utils.run.learning_rate_schedule": 0.02,
    "utils.run.mesh_shape": "",
    "mesh_train_dataset_fn.seed": 0,
    **{f"get_variable_dtype.{x}_dtype": "float32" for x in ("master", "slice", "activation")},
}
RESULTS = {}


def _accuracy(targets, predictions):
    RESULTS["accuracy"] = sum(map(str.__eq__, targets, predictions)) / len(targets)
    return {"accuracy": RESULTS["accuracy"]}


def _register(name, features):
    def dataset_fn(split, shuffle_files, seed=None):
        columns = zip(*(line.split("\t") for line in LINES[name][split]), strict=True)
        return tf.data.Dataset.from_tensor_slices(
            dict(zip(features, map(list, columns), strict=True))
        )

    seqio.TaskRegistry.add(
        name,
        seqio.FunctionDataSource(dataset_fn, list(LINES[name])),
        dict.fromkeys(features, seqio.Feature(VOCABULARY)),
        [seqio.preprocessors.tokenize, seqio.preprocessors.append_eos],
        metric_fns=[_accuracy],
    )


_register("pairs", ["inputs", "targets"])
_register("my_task", ["inputs", "targets"])  # The manual's.
_register("sentences", ["targets"])


def configure(task, files, bindings=(), values=None):
    gin.clear_config()
    model_type = "bitransformer" if task == "pairs" else "lm"
    values = SETTINGS | {"MIXTURE_NAME": task, "utils.run.model_type": model_type} | (values or {})
    lines = [*(f"{name} = {value!r}" for name, value in values.items()), *bindings]
    gin.parse_config_files_and_bindings(["defaults.gin", "dataset.gin", *files], lines, False)


def run(model_dir, *configuration):
    configure(*configuration)
    with tf.Graph().as_default():
        utils.run(None, None, None, None, str(model_dir))


@gin.configurable
def keep_scores(results, vocabulary):
    """The file has six digits only."""
    RESULTS["scores"] = [float(result["scores"]) for result in results]
    return utils.save_scores(results, vocabulary)


def score(model_dir, task, files, bindings=(), values=None):
    """The log-probabilities of the task's test lines."""
    *inputs, targets = zip(*(x.split("\t") for x in LINES[task]["test"]), strict=True)
    options = {
        "inputs_filename": list(inputs[0]) if inputs else None,
        "targets_filename": list(targets),
        "scores_filename": f"{model_dir}/scores",
        "utils.run.eval_checkpoint_step": -1,
    }
    bindings = [*bindings, "score_from_strings.score_postprocess_fn = @keep_scores"]
    run(model_dir, task, ["score_from_file.gin", *files], bindings, (values or {}) | options)
    assert pathlib.Path(model_dir, "scores.targets").read_text("utf-8").splitlines() == [*targets]
    return RESULTS.pop("scores")
