"""A training run, from examples to a model directory."""

import contextlib
import logging
from typing import Any

from mtf_embed.data.text_files import Paths
from mtf_embed.data.vocabulary import compute_vocabulary_checksum
from mtf_embed.errors import UsageError
from mtf_embed.files import Path
from mtf_embed.inference.evaluation import Evaluation
from mtf_embed.runtime.distributed import DistributedOptions, Hosts
from mtf_embed.runtime.selection import Runtime
from mtf_embed.storage.model_directory import ModelDirectory
from mtf_embed.training.dataset import RunRequest, TrainingData
from mtf_embed.training.metrics import MetricsLogger
from mtf_embed.training.preemption import PreemptionHandler
from mtf_embed.training.schedule import require_positive_rates
from mtf_embed.training.trainer import Trainer

_log = logging.getLogger(__name__)


def train(
    model_dir: Path,
    train_file: Paths | None = None,
    valid_file: Paths | None = None,
    *,
    tpu: str | None = None,
    program_dir: Path | None = None,
    coordinator_address: str | None = None,
    process_count: int | None = None,
    process_index: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Trains until the model has made `steps` steps in all, and returns a summary.

    `options` are `gin_file`, `gin_param`, `encoding`, `input_format`, `init_from`,
    `init_checkpoint`, and any setting, such as `steps` or `mesh_shape`.

    A directory that holds a model resumes; otherwise `init_from` may name one whose weights to
    start from. Without a `train_file` or a `dataset`, a new model learns Moby Dick. Of several
    hosts, only the first has a summary.
    """
    directory = ModelDirectory(model_dir)
    request = RunRequest(model_dir, train_file, valid_file, tpu=tpu, **options)
    distributed = DistributedOptions(coordinator_address, process_count, process_index)
    runtime = Runtime(request.settings.config, True, tpu, program_dir, distributed)
    hosts = runtime.hosts
    with PreemptionHandler() as preemption, contextlib.ExitStack() as stack:
        with hosts.synchronize():
            if hosts.is_leader:
                stack.enter_context(directory.acquire_write_lock())
            if directory.has_model != request.is_resumed:
                raise UsageError(f"Another process has just written to {directory.path}.")
            data = request.load_data()
            require_positive_rates(data.settings.config)
        _require_same_run(hosts, data, directory)
        engine = runtime.create_engine(data.settings, data.find_vectors)
        stack.enter_context(contextlib.closing(engine))
        stack.enter_context(hosts.translate_errors())
        coverage = data.pretrained and data.pretrained.measure_coverage(data.counts)
        trainer = Trainer(engine, data, directory, request.origin, request.parent_digest)
        stack.enter_context(contextlib.closing(trainer))
        if trainer.step:
            _log.info("Resuming from step %d.", trainer.step)
        summaries = directory.summaries if hosts.is_leader else None
        logger = MetricsLogger(trainer.step, engine.config, summaries)
        stack.enter_context(contextlib.closing(logger))
        evaluation = _run_steps(trainer, data, logger, preemption)
        if preemption.pending:
            _log.info("Interrupted: step %d is saved, and the same command resumes.", trainer.step)
            hosts.disconnect()
    summary = {
        "model_dir": directory.path,
        "steps": trainer.step,
        "loss": logger.loss,
        "tokens_per_second": logger.tokens_per_second,
        "dropped_tokens": logger.dropped_tokens,
        "validation": evaluation,
        "unigram_perplexity": data.unigram_perplexity,
    }
    return summary | ({"vector_coverage": coverage} if coverage else {}) if hosts.is_leader else {}


def _require_same_run(hosts: Hosts, data: TrainingData, directory: ModelDirectory) -> None:
    if hosts.count == 1:
        return
    description = {
        "settings": [
            data.settings.to_gin(),
            data.settings.config.mesh_shape,
            data.settings.config.layout,
        ],
        "training data": [data.digest, compute_vocabulary_checksum(data.vocabulary)],
        "validation data": data.validation and data.validation.digest,
        "model directories": directory.read_manifest(),
    }
    first, *others = hosts.all_gather(description)
    for index, other in enumerate(others, start=1):
        for name in [name for name in description if other[name] != first[name]]:
            raise UsageError(
                f"Hosts 0 and {index} have different {name}. Run the same command on each, with "
                "a model_dir that all of them share."
            )


def _run_steps(
    trainer: Trainer, data: TrainingData, logger: MetricsLogger, preemption: PreemptionHandler
) -> Evaluation | None:
    """Returns the final validation, if there is one."""
    config, validation = data.settings.config, data.validation
    stop_signal, first_step, evaluation = 0, trainer.step + 1, None

    def collect_metrics(wait_for_all: bool) -> None:
        # The signal comes back through the step, so every host sees it after the same one.
        nonlocal stop_signal
        for step, metrics in trainer.collect_metrics(wait_for_all):
            stop_signal = max(stop_signal, int(metrics.pop("stop_signal")))
            logger.record_step(step, metrics)

    # The first checkpoint precedes the first best weights, and a kill may have come between them.
    if (
        validation
        and not trainer.has_best
        and 0 < trainer.step < config.steps
        and trainer.step % config.validate_every == 0
    ):
        logger.record_validation(trainer.step, trainer.validate(validation))
    with preemption.defer_signals():
        while trainer.step < config.steps and not (stop_signal or trainer.should_stop_early):
            trainer.start_step(preemption.pending or 0)
            step = trainer.step
            must_validate = validation and step % config.validate_every == 0 and step < config.steps
            must_save = step % config.save_every == 0
            collect_metrics(bool(must_validate) or must_save or step == first_step)
            with logger.exclude_time():
                # Validating first, a resumed run never misses a candidate for the best weights.
                if validation and must_validate and not stop_signal:
                    logger.record_validation(step, trainer.validate(validation))
                if must_save:
                    trainer.save()
        collect_metrics(wait_for_all=True)
        trainer.save()
        trainer.finish()
    if trainer.should_stop_early:
        _log.info('Stopped early. The checkpoint "best" has the lowest validation loss.')
    preemption.pending = max(trainer.hosts.all_gather(preemption.pending or stop_signal))
    if validation and not preemption.pending:
        evaluation = trainer.validate(validation)
        logger.record_validation(trainer.step, evaluation)
        trainer.finish()
    return evaluation
