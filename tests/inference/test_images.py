import math

import numpy as np
import PIL.Image
import pytest

import mtf_embed
from mtf_embed import UsageError
from tests import corpora

IMAGES = np.random.default_rng(0).integers(0, 256, [2, 4, 2, 3], np.uint8)
SETTINGS = corpora.TINY | {
    "gin_file": "image",
    "image_shape": [4, 2, 3],
    "sequence_length": 24,
    "num_classes": 2,
    "decoder_layers": ["local_att", "drd"],
    "local_attention_window_size": 7,
    "learning_rate": 0.01,
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    np.savez(directory / "a.npz", images=IMAGES, labels=[0, 1])
    mtf_embed.train(directory, directory / "a.npz", **SETTINGS, steps=150, mesh_shape="length:2")
    return directory


@pytest.fixture(scope="module")
def model(directory):
    return mtf_embed.load(directory)


def test_greedy_sample_equals_training_image_of_its_class(model, directory):
    np.testing.assert_array_equal(model.draw(labels=[1, 0], temperature=0), IMAGES[::-1])
    evaluation = model.evaluate(directory / "a.npz")
    assert evaluation["tokens"] == IMAGES.size
    assert evaluation["bits_per_dimension"] == evaluation["loss"] / math.log(2) < 0.1


def test_grid_keeps_the_top_rows_of_the_images_that_it_completes(model, directory):
    model.write_grid(
        directory / "grid.png", directory / "a.npz", keep_rows=1, temperature=50.0, seed=0
    )
    grid = np.asarray(PIL.Image.open(directory / "grid.png"))
    drawn = np.stack([grid[1:5, 1:3], grid[1:5, 5:7]])
    np.testing.assert_array_equal(drawn[:, :1], IMAGES[:, :1])
    assert np.mean(drawn[:, 1:] == IMAGES[:, 1:]) < 0.5


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES / 255}, "integers from 0 to 255"),
        ({"images": IMAGES[:, :3]}, r"image 1 has shape \[3, 2, 3\]"),
        ({"labels": [0, 2]}, "image 2 has the class 2"),
        ({"labels": [0]}, "as many labels"),
    ],
)
def test_invalid_arrays_are_refused(arrays, message, model, tmp_path):
    np.savez(tmp_path / "bad.npz", **{"images": IMAGES, "labels": [0, 1]} | arrays)
    with pytest.raises(UsageError, match=message):
        model.evaluate(tmp_path / "bad.npz")
