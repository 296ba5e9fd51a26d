"""Brings a model directory of an earlier format up to date.

Every step is atomic and can be repeated, and the directory can be read between any two.
"""

import contextlib
import functools

from mtf_embed.files import Path
from mtf_embed.storage import checkpoints, format_1

_FORMAT_1_SETTINGS = """
table_rate_factor = 1
byte_fallback = False
average_weights = False
dropout_start_epoch = 0
"""


def upgrade_settings(text: str, format_version: int) -> str:
    """Adds what a `config.gin` that lacks a setting was trained with."""
    return _FORMAT_1_SETTINGS + text if format_version == 1 else text


def upgrade_checkpoints(directory: Path) -> None:
    """Rewrites each format 1 checkpoint. A damaged one stays until newer steps displace it."""

    def convert(step: int, checkpoint: checkpoints.Checkpoint) -> None:
        if isinstance(checkpoint, format_1.Checkpoint):
            arrays = checkpoints.read_arrays(checkpoint, checkpoint.shapes)
            checkpoints.write_arrays(directory, arrays, step, checkpoint.metadata)

    remaining = format_1.list_steps(directory)
    for step in sorted(remaining):
        with contextlib.suppress(checkpoints.DamagedCheckpointError):
            checkpoints.read_step(directory, step, functools.partial(convert, step))
            remaining.remove(step)
            format_1.delete_steps_except(directory, remaining)
