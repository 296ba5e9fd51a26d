import subprocess
import sys

import gin
import pytest

import mtf_embed
from mtf_embed import UsageError
from mtf_embed.compat import tf2
from mtf_embed.config.gin_loader import load_settings
from tests import corpora

TWO_WINDOWS = """
block = [@near/mtf_embed.Attention, @far/local_att/mtf_embed.Attention, @mtf_embed.FeedForward]
decoder_layers = %block
width = 24
near/mtf_embed.Attention.memory = @mtf_embed.WindowMemory()
near/mtf_embed.WindowMemory.size = 2
far/mtf_embed.WindowMemory.size = 7
mtf_embed.FeedForward.d_ff = %width
"""
ENTRIES = [
    {"layer": "local_att", "local_attention_window_size": 2},
    {"layer": "local_att", "local_attention_window_size": 7},
    {"layer": "drd", "d_ff": 24},
]
TINY = {name: value for name, value in corpora.TINY.items() if name != "decoder_layers"}


def test_references_resolve_without_tensorflow():
    script = f"""
import sys; sys.modules["tensorflow"] = None
from mtf_embed.config.gin_loader import load_settings
print(load_settings(gin_param={TWO_WINDOWS!r}).config.decoder_layers)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{ENTRIES}\n"


def test_scope_names_of_t5_layers_gin_select_the_layer():
    classes = dict.fromkeys(["att", "local_att", "compressed_att"], "Attention")
    classes |= {"drd": "FeedForward", "gated_gelu": "FeedForward", "moe": "MixtureOfExperts"}
    references = ", ".join(f"@{scope}/mtf_embed.{name}" for scope, name in classes.items())
    assert load_settings(gin_param=f"decoder_layers = [{references}]").config.decoder_layers == [
        *classes
    ]


def test_model_with_references_saves_resumes_loads_and_exports(text_file, tmp_path):
    for steps in 1, 2:
        mtf_embed.train(tmp_path, text_file, gin_param=TWO_WINDOWS, **TINY, steps=steps)
    model = mtf_embed.load(tmp_path)
    assert model.config.decoder_layers == ENTRIES
    export = tf2.saved_model.load(mtf_embed.export(tmp_path, tmp_path / "export"))
    ids = tf2.constant([model.vocabulary.encode(text := "the old cat meows. the owl")])
    (actual,) = export.signatures["score"](ids=ids)["log_prob"]
    assert float(actual) == pytest.approx(model.score([text])[0]["log_prob"], 1e-5)


def test_operative_config_repeats_the_run(text_file, tmp_path):
    values = TINY | {"steps": 2, "mesh_shape": "model:2"}
    first = mtf_embed.train(tmp_path / "a", text_file, gin_param=TWO_WINDOWS, **values)
    path = tmp_path / "a/operative_config.gin"
    assert mtf_embed.train(tmp_path / "b", text_file, gin_file=path)["loss"] == first["loss"]
    assert {"engine = 'placement'", "mesh_shape = 'model:2'"} <= set(path.read_text().splitlines())


@gin.configurable
class ScopedGain(mtf_embed.Layer):
    def __init__(self, gain=1.0):
        self.gain = gain

    def call(self, context, x):
        ScopedGain.gains.append(self.gain)
        return x * self.gain


def test_own_layer_class_gets_the_bindings_of_its_scope(text_file, tmp_path):
    ScopedGain.gains = []
    bindings = ["decoder_layers = [@a/ScopedGain, @b/ScopedGain]", "b/ScopedGain.gain = 3.0"]
    mtf_embed.train(tmp_path, text_file, gin_param=bindings, **TINY, steps=0)
    mtf_embed.load(tmp_path)
    assert ScopedGain.gains == [1.0, 3.0] * 2


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        (f"{TWO_WINDOWS}\nfra/mtf_embed.WindowMemory.size = 3", "has no effect"),
        (f"{TWO_WINDOWS}\nfar/mtf_embed.WindowMemory.size = 0", "local_attention_window_size is 0"),
        (f"{TWO_WINDOWS}\nmtf_embed.Attention.heads = 2", "heads"),
        ("decoder_layers = [@mtf_embed.WindowMemory]", "not a layer"),
        ("decoder_layers = [{'layer': 'drd', 'num_heads': 2}]", "setting of drd, 'num_heads'"),
        ("decoder_layers = ['@gin.singleton']", "not a subclass of mtf_embed.Layer"),
    ],
)
def test_invalid_reference_is_refused(bindings, message):
    with pytest.raises(UsageError, match=message):
        mtf_embed.plan(gin_param=bindings, clusters=[{"token_count": 9}])
