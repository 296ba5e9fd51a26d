"""Reads the checkpoints of format 1, which are TensorFlow's: `step-N.index` and its data file."""

import contextlib
import os
import re
from collections.abc import Iterator

from mtf_embed import files
from mtf_embed.errors import UsageError
from mtf_embed.files import Path
from mtf_embed.storage.variables import Regions, Shards, to_slices

_METADATA_PREFIX = "notes/"
_FILE = re.compile(r"step-(\d+)\.(index|data-\d+-of-\d+)(\.tempstate\d+)?")


def list_steps(directory: Path) -> list[int]:
    matches = (re.fullmatch(r"step-(\d+)\.index", x) for x in files.list_directory(directory))
    return [int(match[1]) for match in matches if match]


def delete_steps_except(directory: Path, kept_steps: list[int]) -> None:
    """An index goes before its data."""
    for name in sorted(files.list_directory(directory), reverse=True):
        if (match := _FILE.fullmatch(name)) and (int(match[1]) not in kept_steps or match[3]):
            files.remove(os.path.join(directory, name))


class Checkpoint:
    def __init__(self, prefix: str) -> None:
        if "[" in prefix or "\\" in prefix.replace(os.sep, ""):
            raise UsageError(f"A format 1 checkpoint can't be read under a [ or a \\: {prefix}.")
        try:
            from mtf_embed.compat import tf
        except ImportError as error:
            raise UsageError(
                f"{prefix} has format 1, which needs TensorFlow. Run train on its model directory "
                "once without program_dir to migrate it."
            ) from error
        self._error_types = tf.errors.OpError, RuntimeError
        with self._translate_errors():
            self._reader = tf.train.NewCheckpointReader(prefix)
            self.shapes = dict(self._reader.get_variable_to_shape_map())
            names = [name for name in self.shapes if name.startswith(_METADATA_PREFIX)]
            self.metadata = {
                name.removeprefix(_METADATA_PREFIX): float(self._reader.get_tensor(name))
                for name in names
            }
        for name in names:
            del self.shapes[name]

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except self._error_types as error:
            raise ValueError(str(error)) from error

    def read(self, regions: Regions) -> Shards:
        shards = {}
        for name, own in regions.items():
            with self._translate_errors():
                array = self._reader.get_tensor(name)
            shards[name] = {region: array[to_slices(region)].copy() for region in own}
        return shards
