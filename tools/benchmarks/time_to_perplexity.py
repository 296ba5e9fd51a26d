"""How long training on gcide takes to reach the quality of 1,000 steps of version 0.3's defaults.

All runs train the default model on the same batches of the same closed vocabulary. The clock runs
while a model is built and while it trains, but not while it is validated.
"""

import argparse
import contextlib
import functools
import itertools
import math
import operator
import pathlib
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import mtf_embed
from mtf_embed.special_tokens import UNKNOWN_ID
from tools.benchmarks.runs import create_trainer, load_data, read_initial_weights, run_train_step
from tools.benchmarks.shapes import Settings
from tools.benchmarks.timing import Worker, check_target
from tools.benchmarks.training import make_clusters

BASELINE_STEPS, TUNED_ADAM_STEPS, VALIDATION_BATCHES = 1000, 550, 10
ROUND_COUNT = 25
DEFAULT_NAME, BASELINE_NAME = "The defaults", "The defaults of 0.3"
BASELINE = {"optimizer": "adafactor", "average_weights": False, "warmup_steps": 100}
BASELINE |= {"dropout_start_epoch": 0, "attention_dropout_rate": None}
TUNED_ADAM = {"optimizer": "adam", "average_weights": False, "learning_rate": 0.004}
TUNED_ADAM |= {"decay": "linear", "warmup_steps": 20, "decay_steps": TUNED_ADAM_STEPS - 20}


class Point(NamedTuple):
    step: float
    seconds: float
    loss: float


class TrainingRun(NamedTuple):
    run_step: Callable[[], Any]
    compute_loss: Callable[[], float]
    seconds_to_build: float


def _prepare(corpus: pathlib.Path, directory: pathlib.Path, settings: Settings) -> tuple[Any, ...]:
    """The model directory, the training data and the rows to validate on, less unseen words."""
    data = load_data(settings, corpus / "train.txt", corpus / "valid.txt")
    rows, count = data.validation.rows, VALIDATION_BATCHES * data.settings.config.batch_size
    rows = [rows[index] for index in np.linspace(0, len(rows) - 2, count).astype(int)]
    rows = [row | {"targets": row["targets"] * (row["targets"] != UNKNOWN_ID)} for row in rows]
    return directory, data, rows


def set_up_mtf_embed(directory: pathlib.Path, data: Any, rows: list[Any]) -> TrainingRun:
    import mtf_embed.runtime.placement  # noqa: F401  (Neither side's import is timed.)

    started = time.perf_counter()
    trainer = create_trainer(directory, data)
    seconds = time.perf_counter() - started
    return TrainingRun(
        lambda: run_train_step(trainer),
        lambda: trainer.evaluate(data.validation._replace(rows=rows))["loss"],
        seconds,
    )


def set_up_pytorch(
    directory: pathlib.Path, data: Any, rows: list[Any], compiled: bool
) -> TrainingRun:
    import torch

    from mtf_embed.data.batches import iterate_batches
    from mtf_embed.data.rows import stack_rows
    from mtf_embed.training.schedule import compute_learning_rate
    from tools.benchmarks.torch_model import TorchModel, to_tensors
    from tools.benchmarks.torch_muon import MuonModel

    config, size = data.settings.config, data.settings.config.batch_size
    weights = read_initial_weights(create_trainer(directory, data), directory)
    batches = iterate_batches(data.rows, config, 0, range(size))
    batches = list(itertools.islice(batches, BASELINE_STEPS))
    held_out = [stack_rows(rows[i : i + size], size, None) for i in range(0, len(rows), size)]
    started, steps = time.perf_counter(), itertools.count(1)
    model_class = MuonModel if config.optimizer == "muon" else TorchModel
    model = model_class(vars(config), weights, compiled=compiled)

    def run_step() -> None:
        number = next(steps)
        model.run_train_step(to_tensors(batches[number - 1]), compute_learning_rate(config, number))

    def compute_loss() -> float:
        with (
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            mock.patch.object(model, "weights", getattr(model, "averages", model.weights)),
        ):
            return -torch.cat([model.log_probs(to_tensors(x)) for x in held_out]).mean().item()

    return TrainingRun(run_step, compute_loss, time.perf_counter() - started)


class Side(NamedTuple):
    set_up: Callable[..., TrainingRun]
    settings: Settings
    steps_per_round: int  # So that all sides reach the goal at about the last round.
    required_speed: float | None = None


def _start_run(side: Side, corpus: pathlib.Path, directory: pathlib.Path) -> TrainingRun:
    return side.set_up(*_prepare(corpus, directory, side.settings))


def _run_round(run: TrainingRun, last: Point, step_count: int, must_validate: bool) -> Point:
    started = time.perf_counter()
    for _ in range(step_count):
        run.run_step()
    seconds = last.seconds + time.perf_counter() - started
    return Point(last.step + step_count, seconds, run.compute_loss() if must_validate else math.inf)


def _train_interleaved(sides: dict[str, Side], corpus: pathlib.Path) -> dict[str, list[Point]]:
    """Each side's learning curve. The sides alternate, so the host's load affects all alike."""
    with contextlib.ExitStack() as stack:
        root = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers, curves = {name: Worker(stack) for name in sides}, {}
        for name, worker in workers.items():
            worker.set_up(_start_run, sides[name], corpus, root / name).result()
            seconds = worker.call(operator.attrgetter("seconds_to_build"))
            curves[name] = [Point(0, seconds, math.inf)]
        for number in range(1, ROUND_COUNT + 1):
            for name, curve in curves.items():
                # Of the baseline, only the last loss is used.
                must_validate = name != BASELINE_NAME or number == ROUND_COUNT
                step_count = sides[name].steps_per_round
                curve.append(workers[name].call(_run_round, curve[-1], step_count, must_validate))
    return curves


def find_crossing(curve: list[Point], goal: float) -> Point:
    """Where the loss first reaches `goal`, interpolated; or else the curve's last point."""
    for before, after in itertools.pairwise(curve):
        if after.loss <= goal:
            fraction = (goal - after.loss) / (before.loss - after.loss)
            step = after.step - fraction * (after.step - before.step)
            return Point(step, after.seconds - fraction * (after.seconds - before.seconds), goal)
    return curve[-1]


def _list_sides(options: argparse.Namespace) -> dict[str, Side]:
    settings = {"byte_fallback": False, "activation_dtype": options.dtype}
    plan = mtf_embed.plan(train_file=options.gcide / "train.txt", **settings)
    words, width = plan.clusters[-1].stop, mtf_embed.Config().d_model
    usual = make_clusters((20_000, width), (40_000, width // 4), (words - 60_000, width // 16))
    sides = {
        DEFAULT_NAME: Side(set_up_mtf_embed, settings, 12),
        BASELINE_NAME: Side(
            set_up_mtf_embed, settings | BASELINE, BASELINE_STEPS // ROUND_COUNT, 3
        ),
    }
    peers = {
        "usual clusters, tuned Adam": (usual | TUNED_ADAM, TUNED_ADAM_STEPS // ROUND_COUNT, 4),
        "usual clusters, our recipe": (usual, 14, 2),
        "our clusters and recipe": ({}, 12, 2),
    }
    for (name, (values, *rest)), mode in itertools.product(peers.items(), ["eager", "compiled"]):
        if options.only in (title := f"PyTorch, {mode}, {name}"):
            set_up = functools.partial(set_up_pytorch, compiled=mode == "compiled")
            sides[title] = Side(set_up, settings | values, *rest)
    return sides


def main(options: argparse.Namespace) -> None:
    if not options.gcide:
        print("\nSkipping time_to_perplexity: it needs --gcide.")
        return
    sides = _list_sides(options)
    curves = _train_interleaved(sides, options.gcide)
    goal = curves[BASELINE_NAME][-1].loss
    ours = find_crossing(curves[DEFAULT_NAME], goal)
    print(f"\nTraining to perplexity {math.exp(goal):.2f}, {options.dtype}")
    for name, side in sides.items():
        step, seconds, loss = find_crossing(curves[name], goal)
        suffix = f", but only perplexity {math.exp(loss):.2f}" * (loss > goal)
        print(f"  {name}: {step:.0f} steps, {seconds:.0f} s, {seconds / ours.seconds:.2f}x{suffix}")
        if side.required_speed:
            speed = seconds / ours.seconds if ours.loss <= goal else 0
            check_target("  Our speed", speed, side.required_speed)
