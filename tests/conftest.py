import functools
import gc
import importlib.util
import json
import os
import shutil

import hypothesis
import pytest

os.environ["NO_GCE_CHECK"] = "true"
os.environ["TRITON_INTERPRET"] = "1"
# Optimizing a program that runs once or twice costs more than it saves. The estimator's tests
# train for hundreds of steps.
if not importlib.util.find_spec("tensorflow_estimator"):
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"  # A very large one overflows in the HTTP client.
os.environ.pop("SLURM_STEP_NUM_TASKS", None)
os.environ.pop("TF_CONFIG", None)

import mtf_embed
from mtf_embed.compat import HAS_ESTIMATOR
from tests import corpora

gc.set_threshold(100_000)  # Building a graph allocates many objects and frees few.

collect_ignore = [] if HAS_ESTIMATOR else ["estimator"]

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[hypothesis.Phase.generate],  # Each example builds a graph: shrinking takes minutes.
    max_examples=20,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    return corpora.write(tmp_path_factory.mktemp("text") / "train.txt", corpora.make_sentences(400))


@pytest.fixture(scope="session")
def pair_file(tmp_path_factory):
    return corpora.write(tmp_path_factory.mktemp("pairs") / "train.tsv", corpora.make_pairs(600))


@pytest.fixture(scope="session")
def language_model_dir(tmp_path_factory, text_file):
    directory = tmp_path_factory.mktemp("language_model")
    clusters = [{"token_count": 9}, {"token_count": 8, "embedding_size": 16}]
    mtf_embed.train(directory, text_file, **corpora.TINY, clusters=clusters, steps=300)
    return directory


@pytest.fixture
def trained(language_model_dir, tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(language_model_dir, tmp_path / "model")


@pytest.fixture(scope="session")
def language_model(language_model_dir):
    return mtf_embed.load(language_model_dir)


@pytest.fixture(scope="session")
def translator_dir(tmp_path_factory, pair_file):
    directory = tmp_path_factory.mktemp("translator")
    mtf_embed.train(directory, pair_file, **corpora.TRANSLATOR, steps=400)
    return directory


@pytest.fixture(scope="session")
def translator(translator_dir):
    return mtf_embed.load(translator_dir)


@pytest.fixture(scope="session")
def create_random_model(tmp_path_factory):
    """Returns a model directory with random weights, in which every context matters."""

    @functools.cache
    def create(serialized_values):
        directory, values = tmp_path_factory.mktemp("random"), json.loads(serialized_values)
        is_pair = values.get("encoder_layers") or values.get("loss_on_targets_only")
        lines = [f"{letter}\t{letter}" if is_pair else letter for letter in corpora.LETTERS]
        clusters = [{"token_count": 6}, {"token_count": 9, "embedding_size": 8}, {"token_count": 3}]
        values = (
            corpora.TINY | {"clusters": clusters, "d_model": 16, "d_kv": 4, "steps": 0} | values
        )
        path = corpora.write(directory / "train.tsv", lines)
        mtf_embed.train(directory, path, **values)
        return directory

    return lambda **values: create(json.dumps(values))
