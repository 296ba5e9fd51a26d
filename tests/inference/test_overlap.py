import itertools
import threading
from unittest import mock

import pytest

import mtf_embed
from mtf_embed.inference import batch_runner
from mtf_embed.inference.overlap import map_overlapped
from tests import corpora


@pytest.mark.parametrize("count", [0, 1, 2, 3, 20])
def test_every_output_comes_in_order(count):
    assert list(map_overlapped(str, range(count))) == list(map(str, range(count)))


def test_batches_may_complete_out_of_order():
    second_has_run = threading.Event()

    def run(batch):
        return second_has_run.set() if batch else second_has_run.wait(30)

    assert list(map_overlapped(run, [0, 1])) == [True, None]


def test_error_stops_an_endless_stream_and_leaves_no_thread():
    batches, threads = itertools.count(-10), set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        list(map_overlapped(lambda x: 1 / x, batches))
    assert next(batches) <= 5
    assert set(threading.enumerate()) <= threads


def test_results_are_exactly_those_of_one_batch_at_a_time(translator, tmp_path):
    lines = corpora.make_pairs(90, seed=3)
    path, prompts = corpora.write(tmp_path / "test.tsv", lines), [x.split("\t")[0] for x in lines]

    def results():
        samples = translator.generate(prompts, 6, temperature=3.0, seed=1)
        beams = translator.generate(prompts, beam_size=3)
        return translator.evaluate(path), translator.score(lines), samples, beams

    overlapped = results()
    with mock.patch.object(batch_runner, "map_overlapped", side_effect=map) as one_at_a_time:
        assert results() == overlapped
    assert one_at_a_time.call_count >= 4


@pytest.mark.parametrize(
    ("settings", "beams", "overlaps"),
    [
        ({"batch_size": 256}, 2, True),
        ({"batch_size": 256}, 256, False),
        ({"sequence_length": 4096}, 1, False),
        ({"mesh_shape": "batch:2"}, 1, False),
    ],
)
def test_only_small_batches_on_one_device_overlap(settings, beams, overlaps, language_model_dir):
    model = mtf_embed.load(language_model_dir, **settings)
    with mock.patch.object(batch_runner, "map_overlapped", side_effect=map) as overlap:
        model.generate(["the"], 1, beam_size=beams)
    assert overlap.called == overlaps
