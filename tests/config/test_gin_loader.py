import dataclasses
import pathlib

import gin
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtf_embed import Config, UsageError
from mtf_embed.config import gin_loader
from mtf_embed.config.gin_extensions import list_shipped_files
from mtf_embed.mesh.layout import choose_layout


def parse_config(*arguments, **values):
    return gin_loader.load_settings(*arguments, **values).config


def test_files_then_bindings_then_keywords_apply_and_leave_gin_as_it_was(tmp_path):
    before = gin.config_str()
    (tmp_path / "a.gin").write_bytes(
        b'\xef\xbb\xbfinclude "tiny.gin"\r\nd_ff = %d_model\r\ndecoder_layers = ["moe"] * 2\r\n'
    )
    config = parse_config("", tmp_path / "a.gin", ["d_model = 24", "steps = 3"], steps=4)
    assert (config.d_kv, config.d_ff, config.decoder_layers, config.steps) == (
        16,
        24,
        ["moe"] * 2,
        4,
    )
    assert gin.config_str() == before


@pytest.mark.parametrize("name", [x for x in list_shipped_files() if not x.startswith("t5/")])
def test_every_shipped_file_parses(name):
    models = {"datasets/fashion_mnist.gin": "image", "datasets/wmt14_en_de.gin": "translator"}
    before = [models.get(name, "pod")] if name.startswith(("datasets", "layouts")) else []
    config = parse_config("", [*before, name])
    assert config != parse_config("", before)
    cores = name.removesuffix(".gin").partition("tpu_")[2]
    assert not cores or choose_layout(config, 1).device_count == int(cores)


@given(st.text() | st.just("%d_model'\nimport os\n@x()\\"))
def test_text_stays_text_in_a_saved_config(text):
    config = Config(text_feature=text)
    assert parse_config(gin_loader.Settings(config).to_gin()) == config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gin_param": "d_modle = 3"}, "'d_modle'. Did you mean 'd_model'"),
        ({"d_modle": 3}, "Did you mean 'd_model'"),
        ({"gin_file": "smal"}, "Did you mean 'models/small.gin'"),
        ({"gin_param": "singletn.constructor = 1"}, "Did you mean 'singleton"),
        ({"gin_param": "optimizer = adam"}, "Strings need quotes"),
        ({"gin_param": "optimizer = 'sgd'"}, "optimizer is 'sgd'.*'adam' or 'adafactor'"),
        ({"batch_size": 0}, "batch_size is 0.* equal to 1"),
        ({"sequence_length": 10**9}, "equal to 1048576"),
        ({"vocabulary_size": 10**9}, "equal to 16777216"),
        ({"learning_rate": float("nan")}, "learning_rate is nan"),
        ({"steps": True}, "steps is True"),
        ({"encoder_layers": ["att"]}, "enc_att"),
    ],
)
def test_usage_error_is_a_single_line(arguments, message):
    with pytest.raises(UsageError, match=message) as error:
        parse_config(**arguments)
    assert "\n" not in str(error.value)


def test_reference_lists_every_setting():
    page = (pathlib.Path(__file__).parents[2] / "docs/configuration.md").read_text("utf-8")
    assert [x.name for x in dataclasses.fields(Config) if f"`{x.name}`" not in page] == []
    assert "| |" not in page
