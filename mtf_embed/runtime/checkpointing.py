"""Moves an engine's variables to and from checkpoints. Each host handles only its own shards."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from mtf_embed.errors import RetryableError, UsageError, get_first_line
from mtf_embed.files import Path
from mtf_embed.runtime.engine import Engine
from mtf_embed.storage import checkpoints
from mtf_embed.storage.variables import (
    ITERATE_PREFIX,
    SLOT_MARK,
    Shards,
    copy_shards,
    initialize_shards,
)

_CHANNEL = "save"


class Restored(NamedTuple):
    step: int
    metadata: dict[str, float]


def restore_variables(engine: Engine, directory: Path, weights_only: bool = False) -> Restored:
    """Loads the newest checkpoint that every host can read.

    The optimizer starts afresh with `weights_only`, and from a step 0 that has no state for it.
    """

    def read(step: int, checkpoint: checkpoints.Checkpoint) -> tuple[Shards, Restored]:
        regions = dict(engine.get_local_regions())
        slots = [name for name in regions if SLOT_MARK in name]
        absent = {x for x in slots if weights_only or x not in checkpoint.shapes}
        copied = {x: regions.pop(x) for x in absent if x.startswith(ITERATE_PREFIX)}
        new = {x: regions.pop(x) for x in absent - copied.keys() if weights_only or not step}
        for name in regions:
            found, expected = checkpoint.shapes.get(name, "missing"), engine.variables[name].shape
            if found != expected:
                raise UsageError(
                    f"{checkpoints.get_path(directory, step)} does not fit the model: {name} is "
                    f"{found} there, not {expected}."
                )
        shards = checkpoint.read(regions) | initialize_shards(engine.variables, new, 0)
        shards |= {x: copy_shards(shards[x.removeprefix(ITERATE_PREFIX)]) for x in copied}
        return shards, Restored(step, checkpoint.metadata)

    def read_on_all_hosts(step: int) -> tuple[Shards, Restored]:
        step = min(engine.hosts.all_gather(step))
        with engine.hosts.synchronize(error_type=checkpoints.DamagedCheckpointError):
            return checkpoints.read_step(directory, step, lambda checkpoint: read(step, checkpoint))

    shards, restored = checkpoints.read_newest(directory, read_on_all_hosts)
    engine.set_variables(shards)
    return restored


class CheckpointSaver:
    """Copies the variables to the host, then writes them while training continues.

    The leader completes its first checkpoint inside the context that `describe_model` returns.
    """

    def __init__(
        self, engine: Engine, describe_model: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._engine, self._hosts = engine, engine.hosts
        self._describe_model = describe_model
        self._pool = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def save(
        self, directory: str, step: int, keep: int, metadata: Mapping[str, float], has_slots: bool
    ) -> None:
        """Saves `step`, then deletes all but the `keep` newest checkpoints up to it."""
        self.wait()
        names = [name for name in self._engine.variables if has_slots or SLOT_MARK not in name]
        shards = self._engine.get_variables(names)
        self._pending = self._pool.submit(
            self._write, directory, step, keep, metadata, names, shards
        )

    def wait(self) -> None:
        """Returns once the last save is complete, or raises its error."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def describe_model(self) -> AbstractContextManager[None]:
        """Only the first call does anything."""
        describe, self._describe_model = self._describe_model, nullcontext
        return describe()

    def raise_if_failed(self) -> None:
        """With several hosts the error waits for the next save, which all reach together."""
        if self._hosts.count == 1 and self._pending and self._pending.done():
            self.wait()

    def _write(
        self,
        directory: str,
        step: int,
        keep: int,
        metadata: Mapping[str, float],
        names: list[str],
        shards: Shards,
    ) -> None:
        hosts, path = self._hosts, checkpoints.get_path(directory, step)
        specs = {name: self._engine.variables[name] for name in names}
        with hosts.synchronize(_CHANNEL):
            if not all(np.isfinite(x).all() for own in shards.values() for x in own.values()):
                raise UsageError(
                    f"The weights are not finite after step {step}, which was not saved. "
                    "Try a lower learning_rate."
                )
        try:
            with hosts.synchronize(_CHANNEL):
                if hosts.is_leader:
                    checkpoints.delete_step(directory, step)
            with hosts.synchronize(_CHANNEL):
                checkpoints.write_shards(path, specs, shards)
            with hosts.synchronize(_CHANNEL):
                if hosts.is_leader:
                    with self.describe_model():
                        checkpoints.write_index(path, specs, metadata)
        except (OSError, UsageError) as error:
            if hosts.is_leader:
                checkpoints.delete_steps_except(directory, checkpoints.list_steps(directory))
            raise RetryableError(
                f"Could not save step {step}; earlier ones are intact. {get_first_line(error)}"
            ) from error
        if hosts.is_leader:
            # A later step is damaged, or training would have resumed from it.
            kept = [other for other in checkpoints.list_steps(directory) if other <= step]
            checkpoints.delete_steps_except(directory, kept[:keep])

    def close(self) -> None:
        self._pool.shutdown()
