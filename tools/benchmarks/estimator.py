"""A training step under upstream's estimator, with its adaptive softmax and with ours.

It needs the estimator extra. The model is an encoder-decoder, since upstream's language model
can't train with upstream's adaptive softmax.
"""

import argparse
import functools
import importlib.util
import pathlib
import statistics
import tempfile
import time
import types

from tools.benchmarks.shapes import CLUSTERS, MODEL, VOCABULARY, sample_zipf_ids
from tools.benchmarks.timing import Workload, check_target, run_benchmark

_UPSTREAM = """
import mesh_tensorflow.transformer.adaptive_softmax
get_vocab_embedding_cls.cls = @transformer.adaptive_softmax.AdaptiveSoftmaxVocabEmbedding
Unitransformer.loss_fn = @transformer.adaptive_softmax.adaptive_softmax_loss_fn
transformer.adaptive_softmax.AdaptiveSoftmaxVocabEmbedding.clusters = %clusters
"""


def set_up_estimator(dtype: str, steps: int, blocks: int, is_ours: bool) -> Workload:
    import mtf_embed.t5  # noqa: F401, I001
    import gin
    from mesh_tensorflow.transformer import utils
    from mtf_embed.compat import tf

    seconds = []

    class Timer(tf.train.SessionRunHook):
        def before_run(self, context: object) -> None:
            seconds.append(-time.perf_counter())

        def after_run(self, context: object, values: object) -> None:
            seconds[-1] += time.perf_counter()

    def train(estimator: tf.estimator.Estimator, *_: object, **__: object) -> None:
        inputs, targets = sample_zipf_ids([2, MODEL["batch_size"], MODEL["sequence_length"]])
        batch = {"inputs": inputs, "targets": targets}
        estimator.train(
            lambda params: tf.data.Dataset.from_tensors(batch).repeat(), [Timer()], steps + 1
        )

    padding = -VOCABULARY % 128
    values = {
        name: MODEL[name] for name in ("d_model", "d_ff", "num_heads", "d_kv", "dropout_rate")
    }
    values["utils.run.mesh_shape"] = ""
    values |= {"num_layers": blocks, "get_variable_dtype.activation_dtype": dtype}
    values["clusters"] = [
        *CLUSTERS[:2],
        CLUSTERS[2] | {"token_count": CLUSTERS[2]["token_count"] + padding},
    ]
    gin.parse_config_file(str(pathlib.Path(utils.__file__).parent / "gin/defaults.gin"))
    gin.parse_config("include 't5/adaptive_softmax.gin'" if is_ours else _UPSTREAM)
    gin.parse_config([f"{name} = {value!r}" for name, value in values.items()])
    with tempfile.TemporaryDirectory() as directory:
        utils.run(
            *(None, None, None, None, directory),
            vocabulary=types.SimpleNamespace(vocab_size=VOCABULARY),
            train_dataset_fn=train,
            train_model_fn=train,
            batch_size=MODEL["batch_size"],
            sequence_length=MODEL["sequence_length"],
            train_steps=steps + 1,
        )
    return lambda: statistics.median(seconds[1:])


def main(options: argparse.Namespace) -> None:
    if not importlib.util.find_spec("tensorflow_estimator"):
        print("\nSkipping estimator: it needs the estimator extra.")
        return
    for blocks in 1, 3:
        implementations = {
            name: functools.partial(
                set_up_estimator, options.dtype, options.rounds, blocks, name == "mtf_embed"
            )
            for name in ("mtf_embed", "upstream")
        }
        title = f"Estimator, {blocks} + {blocks} blocks: the last column is seconds a step"
        ours, theirs = run_benchmark(title, implementations, 1).values()
        check_target("Speed over upstream's softmax", theirs.value / ours.value, 3)
