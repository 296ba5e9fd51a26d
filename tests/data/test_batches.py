import itertools

import numpy as np

from mtf_embed import Config
from mtf_embed.data.batches import iterate_batches
from mtf_embed.data.converters import get_converter


def test_each_epoch_has_every_row_once_in_its_own_order():
    config = Config(sequence_length=1, batch_size=4)
    rows = get_converter(config).make_rows(np.arange(3, 23))
    batches = itertools.islice(iterate_batches(rows, config, 0, range(4)), 10)
    first, second = np.concatenate([x["targets"] for x in batches]).reshape(2, 20).tolist()
    assert sorted(first) == sorted(second) == list(range(3, 23))
    assert first != second


def test_packed_examples_may_fill_a_row_exactly():
    converter = get_converter(Config(sequence_length=5, pack_lines=True))
    rows = converter.make_rows(np.array([3, 1, 4, 5, 1, 6, 1]))
    assert [rows[x]["targets"].tolist() for x in range(len(rows))] == [[3, 1, 4, 5, 1], [6, 1]]
