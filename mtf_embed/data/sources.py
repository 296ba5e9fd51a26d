"""Where examples come from: files, a TensorFlow data set, or Moby Dick."""

import collections
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from mtf_embed import files
from mtf_embed.config.schema import Config
from mtf_embed.data import readers
from mtf_embed.data.converters import get_converter
from mtf_embed.data.example import Example, get_feature
from mtf_embed.data.moby_dick import read_moby_dick
from mtf_embed.data.text_files import Paths
from mtf_embed.errors import UsageError, get_first_line


@dataclasses.dataclass
class Source:
    name: str
    read: Callable[[], Iterable[Example]]
    identity: str | None = None  # Saves reading everything, where a name fixes the content.
    _digest: str | None = None  # Known once the examples have been read to their end.

    def iterate_examples(self) -> Iterator[Example]:
        checksum, example = hashlib.sha256(), None
        for example in self.read():
            for field in () if self.identity else example.fields:
                is_text = isinstance(field, str)
                checksum.update(field.encode() if is_text else np.asarray(field, "<i4").tobytes())
                checksum.update(b"\0")
            yield example
        if example is None:
            raise UsageError(f"{self.name} is empty.")
        self._digest = checksum.hexdigest()

    @property
    def digest(self) -> str:
        """Identifies the examples, whatever their files' names, encoding and line endings."""
        if self.identity:
            return hashlib.sha256(self.identity.encode()).hexdigest()
        if self._digest is None:
            collections.deque(self.iterate_examples(), maxlen=0)
        return str(self._digest)


def open_file_source(
    paths: Paths, encoding: str, input_format: str | None, config: Config
) -> Source:
    inputs = readers.open_inputs(paths, encoding, input_format)
    return Source(inputs.name, lambda: get_converter(config).read_files(inputs))


def open_moby_dick_source(held_out: bool) -> Source:
    return Source(
        "Moby Dick", lambda: [Example(location, (x,)) for location, x in read_moby_dick(held_out)]
    )


def open_dataset_source(config: Config, split: str) -> Source:
    """A split of `config.dataset`: all its shards, always in the same order."""
    if config.dataset is None:
        raise UsageError(f"The split {split!r} needs the dataset setting.")
    builder = _open_builder(config.dataset, config.dataset_dir)
    name = f"{builder.info.full_name}, split {split}"
    names = (converter := get_converter(config)).field_names
    try:
        read_records = _open_records(builder, split, name, config)
    except UsageError:
        raise
    except (AssertionError, KeyError, ValueError) as error:
        raise UsageError(f"Can't read {name}: {get_first_line(error)}") from error

    def read() -> Iterator[Example]:
        for number, fields in enumerate(read_records(), start=1):
            yield converter.parse_record(f"{name}, example {number}", fields)

    return Source(name, read, f"{name}, {builder.info.splits[split].num_examples}, {names}")


def _open_records(
    builder: Any, split: str, name: str, config: Config
) -> Callable[[], Iterator[tuple]]:
    """Returns a function that iterates over the values of the config's features."""
    names = get_converter(config).field_names
    if getattr(builder.info.file_format, "value", None) == "array_record":  # It has no tf.data.
        records = builder.as_data_source(split=split)
        return lambda: (tuple(get_feature(name, record, x) for x in names) for record in records)
    dataset = builder.as_dataset(split=split, shuffle_files=False)
    for item in names:
        get_feature(name, dataset.element_spec, item)
    columns = dataset.map(lambda record: {x: get_feature(name, record, x) for x in names})
    batches = columns.batch(get_converter(config).record_batch_size)
    return lambda: (
        row
        for batch in batches.as_numpy_iterator()
        for row in zip(*map(batch.get, names), strict=True)
    )


def _open_builder(name: str, data_dir: str | None) -> Any:
    import tensorflow_datasets as tfds  # Takes seconds, and most runs never need it.

    try:
        if files.exists(f"{name}/dataset_info.json"):
            return tfds.builder_from_directory(name)
        builder = tfds.builder(name, data_dir=data_dir)
        if not builder.is_prepared():
            builder.download_and_prepare()
        return builder
    except Exception as error:  # Each data set has code of its own, which may raise anything.
        raise UsageError(f"Can't open the dataset {name!r}: {get_first_line(error)}") from error
