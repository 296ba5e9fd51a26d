"""A real TensorFlow data set, on disk."""

import socket

import pytest
import tensorflow_datasets as tfds

import mtf_embed
from mtf_embed.compat import tf
from mtf_embed.data.sources import open_dataset_source
from mtf_embed.storage.checkpoints import read_weights
from tests import corpora
from tests.harness import assert_all_close

SPLITS = {"train": corpora.make_pairs(60), "test": corpora.make_pairs(10, seed=1)}
SETTINGS = corpora.TRANSLATOR | {"input_feature": "pair/en", "target_feature": "pair/de"}


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("A socket was opened."))


@pytest.fixture
def builder(tmp_path, request):
    def columns(lines):
        english, german = zip(*(line.split("\t") for line in lines), strict=True)
        return tf.data.Dataset.from_tensor_slices({"pair": {"en": [*english], "de": [*german]}})

    return tfds.dataset_builders.store_as_tfds_dataset(
        "numbers",
        "1.0.0",
        tfds.features.FeaturesDict({"pair": tfds.features.Translation(["en", "de"])}),
        {split: columns(lines) for split, lines in SPLITS.items()},
        file_format=getattr(request, "param", "tfrecord"),
        data_dir=tmp_path / "datasets",
        download_config=tfds.download.DownloadConfig(num_shards=3, try_download_gcs=False),
    )


def test_sharded_data_set_trains_resumes_and_evaluates(builder, tmp_path):
    by_name = {"dataset": "numbers", "dataset_dir": tmp_path / "datasets", "valid_split": "test"}
    summary = mtf_embed.train(tmp_path / "whole", **SETTINGS, **by_name, steps=6)
    mtf_embed.train(tmp_path / "resumed", **SETTINGS, dataset=builder.data_dir, steps=3)
    mtf_embed.train(tmp_path / "resumed", steps=6)
    weights = [read_weights(tmp_path / name / "checkpoints") for name in ("whole", "resumed")]
    assert_all_close(*weights, 0)
    model = mtf_embed.load(tmp_path / "resumed")
    expected = model.evaluate(corpora.write(tmp_path / "test.tsv", SPLITS["test"]))
    assert summary["validation"] == pytest.approx(expected, rel=1e-5)
    assert model.evaluate(split="test") == summary["validation"]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"train_split": "tran"}, "split tran"), ({"input_feature": "pair/fr"}, "Known: de, en")],
)
def test_wrong_split_or_feature_is_named(change, message, builder, tmp_path):
    with pytest.raises(mtf_embed.UsageError, match=message):
        mtf_embed.train(tmp_path / "model", **SETTINGS | change, dataset=builder.data_dir)


@pytest.mark.parametrize("builder", ["array_record"], indirect=True)
def test_array_record_data_set_is_read(builder):
    source = open_dataset_source(
        mtf_embed.Config(**SETTINGS, dataset=str(builder.data_dir)), "test"
    )
    assert sorted("\t".join(x.fields) for x in source.iterate_examples()) == sorted(SPLITS["test"])


def test_fine_tuning_on_files_inherits_no_data_settings(builder, pair_file, tmp_path):
    mtf_embed.train(
        tmp_path / "a", **SETTINGS, dataset=builder.data_dir, valid_split="test", steps=0
    )
    assert (
        mtf_embed.train(tmp_path / "b", pair_file, init_from=tmp_path / "a")["validation"] is None
    )
    config = mtf_embed.load(tmp_path / "b").config
    assert (config.dataset, config.input_feature) == (None, "input")
