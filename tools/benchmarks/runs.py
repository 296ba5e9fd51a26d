"""The parts of `mtf_embed.train` that the benchmarks time on their own."""

import pathlib

import numpy as np

from mtf_embed.config.gin_loader import Settings as RunSettings
from mtf_embed.data.rows import Rows
from mtf_embed.data.words import WordVocabulary
from mtf_embed.runtime.selection import Runtime
from mtf_embed.storage.checkpoints import read_weights
from mtf_embed.storage.model_directory import ModelDirectory
from mtf_embed.training.dataset import RunRequest, TrainingData
from mtf_embed.training.trainer import Trainer
from tools.benchmarks.shapes import Settings


def load_data(
    settings: Settings, train: pathlib.Path, valid: pathlib.Path | None = None
) -> TrainingData:
    return RunRequest(None, train, valid, **settings).load_data()


def wrap_rows(settings: RunSettings, rows: Rows) -> TrainingData:
    return TrainingData(settings, WordVocabulary([]), rows, "", np.zeros(0))


def create_trainer(directory: pathlib.Path, data: TrainingData) -> Trainer:
    engine = Runtime(data.settings.config, is_training=True).create_engine(data.settings)
    return Trainer(engine, data, ModelDirectory(directory))


def run_train_step(trainer: Trainer) -> float:
    """Returns the loss."""
    trainer.start_step()
    ((_, metrics),) = trainer.collect_metrics(wait_for_all=True)
    return metrics["loss"]


def read_initial_weights(trainer: Trainer, directory: pathlib.Path) -> dict[str, np.ndarray]:
    trainer.save()
    trainer.finish()
    return read_weights(directory / "checkpoints")
