"""Several hosts on `jax.distributed`: how they find each other and exchange small values."""

import collections
import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from typing import Any, ClassVar

from mtf_embed.errors import LostHostError, UsageError, get_first_line

HEARTBEAT_TIMEOUT_SECONDS = 40
START_TIMEOUT_SECONDS = 300
# Another host may be tokenizing a large corpus. The heartbeat notices if it is lost.
_WAIT_TIMEOUT_MILLISECONDS = 24 * 3600 * 1000


@dataclasses.dataclass(frozen=True)
class DistributedOptions:
    """What is None, JAX reads from Slurm's variables or from the TPU pod."""

    coordinator_address: str | None = None
    process_count: int | None = None
    process_index: int | None = None


def find_distributed_options(
    flags: DistributedOptions, platform: str, is_training: bool
) -> DistributedOptions | None:
    """`TF_CONFIG` and Slurm apply to training only: their tasks may score different files."""
    if flags.process_count == 1:
        return None
    if flags != DistributedOptions():
        address, count, index = dataclasses.astuple(flags)
        if address is None or count is None or index is None or not 0 <= index < count:
            raise UsageError(
                "Give coordinator_address, process_count and a process_index from 0 to "
                f"process_count - 1 together, not {address!r}, {count} and {index}."
            )
        return flags
    if is_training and (tf_config := os.environ.get("TF_CONFIG")):
        distributed = _parse_tf_config(tf_config)
        return None if distributed.process_count == 1 else distributed
    is_slurm_job = is_training and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    return DistributedOptions() if is_slurm_job or platform == "tpu" else None


def _parse_tf_config(text: str) -> DistributedOptions:
    try:
        parsed = json.loads(text)
        jobs, task = parsed["cluster"], parsed["task"]
        tasks = [(job, index) for job in sorted(jobs) for index in range(len(jobs[job]))]
        rank = tasks.index((task["type"], int(task["index"])))
        distributed = DistributedOptions(jobs[tasks[0][0]][0], len(tasks), rank)
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(
            'TF_CONFIG must look like {"cluster": {"worker": ["host0:2222", "host1:2222"]}, '
            f'"task": {{"type": "worker", "index": 0}}}}: {error!r}'
        ) from error
    if jobs.keys() - {"chief", "worker"}:
        raise UsageError(f"TF_CONFIG may name a chief and workers only, not {sorted(jobs)}.")
    return distributed


class Hosts:
    """This process among those that run the same command. By default it is alone."""

    # JAX connects a process once, so these count for the whole process.
    _round_counts: ClassVar[collections.Counter[str]] = collections.Counter()

    def __init__(self, distributed: DistributedOptions | None = None) -> None:
        self.index, self.count = 0, 1
        if distributed:
            state = _connect(distributed)
            self.index, self.count, self._client = (
                state.process_id,
                state.num_processes,
                state.client,
            )

    @property
    def is_leader(self) -> bool:
        return self.index == 0

    def all_gather(self, value: Any, channel: str = "main") -> list[Any]:
        """Every host's JSON `value`. Each thread that calls it needs its own `channel`."""
        if self.count == 1:
            return [value]
        self._round_counts[channel] += 1
        number = self._round_counts[channel]
        keys = [f"mtf_embed/{channel}/{number}/{index}" for index in range(self.count)]
        self._client.key_value_set(keys[self.index], json.dumps(value))
        values = [self._client.blocking_key_value_get(x, _WAIT_TIMEOUT_MILLISECONDS) for x in keys]
        # Every host has begun this round, so it has read the previous one.
        self._client.key_value_delete(f"mtf_embed/{channel}/{number - 1}/{self.index}")
        return list(map(json.loads, values))

    @contextlib.contextmanager
    def synchronize(
        self, channel: str = "main", error_type: type[Exception] = UsageError
    ) -> Iterator[None]:
        """Waits for every host to leave the block. If one fails, the others raise `error_type`."""
        try:
            yield
        except Exception as error:
            self.all_gather(get_first_line(error), channel)
            raise
        for index, message in enumerate(self.all_gather(None, channel)):
            if message:
                raise error_type(f"Host {index} failed: {message}")

    @contextlib.contextmanager
    def translate_errors(self) -> Iterator[None]:
        """A collective fails when its peer is gone."""
        try:
            yield
        except RuntimeError as error:
            if self.count == 1:
                raise
            raise LostHostError(
                f"A step on {self.count} hosts failed, as it does when one is lost. Run the same "
                f"command on each to resume. {get_first_line(error)}"
            ) from error

    def disconnect(self) -> None:
        """For a process that a signal is about to end, so that the others don't take it as lost."""
        if self.count > 1:
            import jax

            jax.distributed.shutdown()


def _connect(distributed: DistributedOptions) -> Any:
    import jax
    from jax._src.distributed import global_state  # The key-value store has no public name.

    if not jax.distributed.is_initialized():
        # Training handles SIGTERM itself.
        jax.config.update("jax_enable_preemption_service", False)
        address = distributed.coordinator_address
        is_loopback = (address or "").startswith(("localhost:", "127.", "[::1]:"))
        try:
            jax.distributed.initialize(
                address,
                distributed.process_count,
                distributed.process_index,
                cluster_detection_method="deactivate" if address else None,
                coordinator_bind_address=address if is_loopback else None,
                initialization_timeout=START_TIMEOUT_SECONDS,
                heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS,
                shutdown_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS,
            )
        except (RuntimeError, ValueError) as error:
            raise UsageError(
                f"Can't join the other hosts: {get_first_line(error)} To run alone, set "
                "process_count to 1."
            ) from error
    return global_state
