"""t5's command and model class, stock configs, and upstream's own adaptive softmax."""

import json
import os
import pathlib
import pkgutil
import re
import subprocess
import sys

import gin
import pytest

import mtf_embed
from mtf_embed.compat import tf
from tests import corpora
from tests.estimator import task

OURS = ["t5/adaptive_softmax.gin"]


def test_command_takes_t5s_flags(tmp_path):
    values = task.SETTINGS | {"MIXTURE_NAME": "pairs", "utils.run.train_steps": 2}
    values["utils.run.mesh_devices"] = ["cpu:0"] * 2
    flags = [
        f"--model_dir={tmp_path}",
        "--module_import=tests.estimator.task",
        "--mesh_shape=batch:2",
    ]
    flags += ["--gin_file=dataset.gin", "--gin_file=t5/layers.gin", *corpora.to_flags(values)]
    subprocess.run([sys.executable, "-m", "mtf_embed", "estimator", *flags], check=True)
    assert (tmp_path / "model.ckpt-2.index").exists()
    saved = (tmp_path / "operative_config.gin").read_text()
    assert "run.mesh_shape = 'batch:2'" in saved
    assert "AdaptiveSoftmaxVocabEmbedding.clusters" in saved


def test_command_of_the_manual_trains_as_printed(tmp_path, request):
    root = request.config.rootpath
    command = re.search(
        r"^mtf-embed estimator .*?(?=^```)", (root / "docs/upstream.md").read_text(), re.M | re.S
    )[0]
    (tmp_path / "my_tasks.py").write_text("import tests.estimator.task")
    path = f"{pathlib.Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(root)}
    subprocess.run(command, shell=True, check=True, cwd=tmp_path, env=environment)
    checkpoint = tf.train.load_checkpoint(str(tmp_path / "runs/t5/model.ckpt-2"))
    assert checkpoint.get_variable_to_shape_map()["shared/embedding_0"] == [4096 + 1, 512]


def test_mtf_model_trains_evaluates_predicts_and_scores(tmp_path):
    import t5.models.mtf_model

    task.configure("pairs", ["t5/layers.gin"])
    model = t5.models.mtf_model.MtfModel(
        str(tmp_path), None, batch_size=16, sequence_length=32, learning_rate_schedule=0.02
    )
    model.train("pairs", 400)
    model.eval("pairs", checkpoint_steps=-1, summary_dir=str(tmp_path))
    assert task.RESULTS["accuracy"] == 1
    inputs = str(corpora.write(tmp_path / "inputs", ["four three"]))
    model.predict(inputs, str(tmp_path / "outputs"), temperature=0.0, vocabulary=task.VOCABULARY)
    assert (tmp_path / "outputs-400").read_text() == "vier drei\n"
    scores = tmp_path / "scores"
    model.score(["one"] * 2, ["eins", "zwei"], scores_file=str(scores), vocabulary=task.VOCABULARY)
    correct_score, wrong_score = map(float, scores.with_suffix(".scores").read_text().split())
    assert correct_score > -0.5 > -3 > wrong_score


def test_stock_config_parses_with_all_our_modules_imported(tmp_path):
    for module in pkgutil.walk_packages(mtf_embed.__path__, "mtf_embed."):
        # These need JAX or the serve extra, and register nothing in gin.
        if not re.search(r"__main__|\.kernels|\.linker|\.xla$|\.serving", module.name):
            __import__(module.name)
    gin.clear_config()
    gin.parse_config_files_and_bindings(["defaults.gin", "models/t5.1.1.small.gin"], [], False)
    # The shortest selectors, as operative configs have them.
    gin.parse_config(
        """
        SelfAttention.num_heads = 3
        LayerStack.recompute_grads = False
        serialize_num_microbatches.tokens_per_microbatch_per_replica = 8192
        encoder/make_layer_stack.layers = [@SelfAttention, @DenseReluDense]
        run.optimizer = @AdafactorOptimizer
        """
    )
    assert gin.query_parameter("transformer_layers.SelfAttention.num_heads") == 3


UPSTREAM = """
import json, sys
from tests.estimator import task
import mesh_tensorflow.transformer.adaptive_softmax
module = "mesh_tensorflow.transformer.adaptive_softmax"
bindings = [
    f"get_vocab_embedding_cls.cls = @{module}.AdaptiveSoftmaxVocabEmbedding",
    f"Unitransformer.loss_fn = @{module}.adaptive_softmax_loss_fn",
    f"{module}.AdaptiveSoftmaxVocabEmbedding.clusters = %clusters",
]
ours, theirs, values = json.loads(sys.argv[1])
task.run(theirs, "pairs", [], bindings, values)
# Upstream's loss fails on log-probabilities, but scoring needs no loss.
bindings[1] = "Unitransformer.loss_fn = None"
print(json.dumps([task.score(x, "pairs", [], bindings, values) for x in (ours, theirs)]))
"""


def test_checkpoints_pass_both_ways_between_upstreams_softmax_and_ours(tmp_path):
    clusters = [*task.CLUSTERS, {"token_count": -len(task.PIECES) % 128, "embedding_size": 4}]
    values = {"clusters": clusters, "utils.run.train_steps": 5}
    directories = [str(tmp_path / "ours"), str(tmp_path / "theirs")]
    task.run(directories[0], "pairs", OURS, [], values)
    # In one process, the two softmaxes' gin names would be ambiguous for the other tests.
    command = [sys.executable, "-c", UPSTREAM, json.dumps([*directories, values])]
    output = subprocess.check_output(command, cwd=pathlib.Path(__file__).parents[2])
    for directory, expected in zip(directories, json.loads(output.splitlines()[-1]), strict=True):
        assert task.score(directory, "pairs", OURS, [], values) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        (["Unitransformer.shared_embedding_and_softmax_weights = False"], "ties input and output"),
        (["Unitransformer.ensemble = 2"], "can't be an ensemble"),
        (
            [
                "utils.run.model_type = 'bi_student_teacher'",
                "StudentTeacher.temperature = 1.0",
                "StudentTeacher.fraction_soft = 0.5",
            ],
            "[Dd]istillation",
        ),
    ],
)
def test_unsupported_binding_is_refused(bindings, message, tmp_path):
    with pytest.raises(mtf_embed.UsageError, match=message):
        task.run(tmp_path, "pairs", OURS, bindings, {"utils.run.train_steps": 1})
