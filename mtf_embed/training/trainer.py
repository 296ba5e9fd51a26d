"""A model in training: its steps, validation, saving and restoring."""

import collections
import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

from mtf_embed.data.batches import iterate_batches
from mtf_embed.data.held_out import HeldOut
from mtf_embed.errors import UsageError
from mtf_embed.inference.batch_runner import BatchRunner
from mtf_embed.inference.evaluation import Evaluation, evaluate_held_out
from mtf_embed.runtime.checkpointing import CheckpointSaver, restore_variables
from mtf_embed.runtime.engine import CompiledStep, Engine
from mtf_embed.steps.signatures import ScoreStep, TrainStep
from mtf_embed.storage import checkpoints
from mtf_embed.storage.model_directory import ModelDirectory
from mtf_embed.storage.variables import ITERATE_PREFIX, copy_shards, initialize_shards
from mtf_embed.training.dataset import TrainingData
from mtf_embed.training.schedule import compute_learning_rate

Metrics = dict[str, float]


class Trainer:
    """Resumes if `origin` is `directory`, takes the weights of any other, or else initializes.

    It changes nothing in `directory` until it first saves.
    """

    def __init__(
        self,
        engine: Engine,
        data: TrainingData,
        directory: ModelDirectory,
        origin: ModelDirectory | None = None,
        parent_digest: str | None = None,
    ) -> None:
        self._engine, self._config, self._data = engine, engine.config, data
        self._directory, self.hosts = directory, engine.hosts
        self._scorer = BatchRunner(engine, ScoreStep())
        self._pending: collections.deque[tuple[int, Mapping[str, Any]]] = collections.deque()
        self._best_loss = math.inf
        self.step, self._tokens_read, self._best_step = 0, data.tokens_read, 0
        # A model without dropout has only the default program.
        start_epoch = self._config.dropout_start_epoch if self._config.has_dropout else 0
        self._dropout_start_row = start_epoch * len(data.rows)
        self._get_step_function()  # It declares the variables.
        self.saved_step: int | None = None
        is_resumed = origin is not None and origin.path == directory.path
        if is_resumed:
            self._best_step = self.hosts.all_gather(
                max(checkpoints.list_steps(directory.best), default=0)
            )[0]
            self._best_loss = self._find_best_loss(data.validation) if data.validation else math.inf
            self.restore()
        elif origin:
            restore_variables(
                engine, origin.get_checkpoint_directory(data.init_checkpoint), weights_only=True
            )
        else:
            self._initialize()
        # Counted in tokens, the position in the data survives a change of the batch's shape.
        rows_read = self._tokens_read // self._config.sequence_length
        self._batches = iterate_batches(data.rows, self._config, rows_read, engine.get_local_rows())
        vectors = origin.read_manifest().get("vectors") if origin else None
        vectors = data.pretrained.vectors.checksum if data.pretrained else vectors
        entries = {"corpus": data.digest, "vectors": vectors} | (
            {} if is_resumed else {"origin": parent_digest}
        )
        self._saver = CheckpointSaver(
            engine,
            lambda: directory.replace_description(
                data.settings, data.vocabulary, engine.operative_settings, **entries
            ),
        )

    def _find_best_loss(self, validation: HeldOut) -> float:
        """The saved best weights are evaluated again if their loss is from other data."""
        best = self.hosts.all_gather(checkpoints.read_metadata(self._directory.best))[0]
        if not best or best["data"] == _get_data_key(validation):
            return best.get("loss", math.inf)
        restore_variables(self._engine, self._directory.best, weights_only=True)
        return self.evaluate(validation)["loss"]

    def _get_step_function(self) -> CompiledStep:
        """Dropout has a program of its own, so it costs nothing until the data repeats."""
        end_row = self._tokens_read // self._config.sequence_length + self._config.batch_size
        return self._engine.get_compiled(TrainStep(has_dropout=end_row > self._dropout_start_row))

    @property
    def should_stop_early(self) -> bool:
        """It depends only on the checkpoints, so a resumed run stops at the same step."""
        count, interval = self._config.early_stopping_validations, self._config.validate_every
        return bool(
            count and self.has_best and self.step // interval - self._best_step // interval >= count
        )

    @property
    def has_best(self) -> bool:
        return self._best_loss < math.inf

    def restore(self) -> None:
        self.step, metadata = restore_variables(self._engine, self._directory.checkpoints)
        self.saved_step, self._tokens_read = self.step, int(metadata.get("tokens_read", 0))

    def _initialize(self) -> None:
        engine, pretrained = self._engine, self._data.pretrained
        shards = initialize_shards(engine.variables, engine.get_local_regions(), self._config.seed)
        prefix = ITERATE_PREFIX if self._config.average_weights else ""
        if pretrained and self._config.vectors_mode == "initial":
            for name, first_id, row_count in pretrained.list_tables(self._config):
                for ((start, stop), _), shard in shards[prefix + name].items():
                    pretrained.copy_vectors(shard, first_id + start, min(stop, row_count) - start)
        for name in [name for name in shards if name.startswith(ITERATE_PREFIX)]:
            shards[name.removeprefix(ITERATE_PREFIX)] = copy_shards(shards[name])
        engine.set_variables(shards)

    def start_step(self, stop_signal: int = 0) -> None:
        """Starts training on one batch. `collect_metrics` gives the result."""
        self._saver.raise_if_failed()
        run_step = self._get_step_function()
        self.step += 1
        self._tokens_read += self._config.batch_size * self._config.sequence_length
        rate = compute_learning_rate(self._config, self.step)
        scalars = {"step": self.step, "learning_rate": rate, "stop_signal": stop_signal}
        outputs = run_step(next(self._batches) | scalars)
        self._pending.append((self.step, {**outputs, "learning_rate": rate}))

    def collect_metrics(self, wait_for_all: bool) -> Iterator[tuple[int, Metrics]]:
        """Those of the started steps, less the newest few unless `wait_for_all`."""
        while len(self._pending) > (0 if wait_for_all else self._engine.max_pending_steps):
            step, outputs = self._pending.popleft()
            metrics = {name: float(value) for name, value in outputs.items()}
            if not math.isfinite(metrics["loss"] + metrics["gradient_norm"]):
                raise UsageError(
                    f"The loss or its gradient is not finite at step {step}, which was not saved. "
                    "Try a lower learning_rate."
                )
            yield step, metrics

    def evaluate(self, data: HeldOut) -> Evaluation:
        return evaluate_held_out(self._scorer, data, self._config)

    def validate(self, validation: HeldOut) -> Evaluation:
        """Evaluates the weights, and keeps them if they are the best so far on this data."""
        evaluation = self.evaluate(validation)
        if evaluation["loss"] < self._best_loss:
            if self.saved_step is None:  # A directory with best weights alone can't resume.
                self.save()
            self._best_loss, self._best_step = evaluation["loss"], self.step
            metadata = {"loss": self._best_loss, "data": _get_data_key(validation)}
            self._saver.save(self._directory.best, self.step, 1, metadata, has_slots=False)
        return evaluation

    def save(self) -> None:
        """Returns once the variables are copied. `finish` waits for the files."""
        if self.saved_step != self.step:
            keep, metadata = self._config.keep_checkpoints, {"tokens_read": self._tokens_read}
            self._saver.save(self._directory.checkpoints, self.step, keep, metadata, has_slots=True)
            self.saved_step = self.step

    def finish(self) -> None:
        """Completes the saves, and records the settings even where no step was due."""
        self._saver.wait()
        with self._engine.hosts.synchronize():
            if self.hosts.is_leader:
                with self._saver.describe_model():
                    pass

    def close(self) -> None:
        with contextlib.closing(self._saver):
            self._batches.close()


def _get_data_key(validation: HeldOut) -> int:
    return int(validation.digest[:12], 16)
