"""The default vocabulary on gcide, beside SentencePiece's for the same time and a closed one.

The clock runs while the default model trains, but not while a vocabulary is built.
"""

import argparse
import contextlib
import math
import pathlib
import tempfile
import time
from typing import NamedTuple

from tools.benchmarks.runs import create_trainer, load_data, run_train_step
from tools.benchmarks.shapes import Settings
from tools.benchmarks.timing import check_target, start_process

STEPS, CLOSED_STEPS = 1000, 150


class Outcome(NamedTuple):
    seconds: float
    seconds_per_megabyte: float
    bits_per_byte: float


def train(
    corpus: pathlib.Path, settings: Settings, max_steps: float, max_seconds: float
) -> Outcome:
    data = load_data(settings, corpus / "train.txt", corpus / "valid.txt")
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        contextlib.closing(create_trainer(pathlib.Path(temporary_directory), data)) as trainer,
    ):
        run_train_step(trainer)
        started = time.perf_counter()
        while trainer.step < max_steps and time.perf_counter() - started < max_seconds:
            run_train_step(trainer)
        seconds, evaluation = time.perf_counter() - started, trainer.evaluate(data.validation)
    share = (trainer.step - 1) * data.settings.config.batch_size / len(data.rows)
    megabytes = share * (corpus / "train.txt").stat().st_size / 1e6
    print(
        f"  {len(data.vocabulary):,} ids, {data.counts.sum():,} tokens, {trainer.step} steps in "
        f"{seconds:.0f} s, {seconds / megabytes:.1f} s a MB, {evaluation}",
        flush=True,
    )
    return Outcome(seconds, seconds / megabytes, evaluation["bits_per_byte"])


def main(options: argparse.Namespace) -> None:
    if not options.gcide:
        print("\nSkipping open_vocabulary: it needs --gcide.")
        return

    def run(settings: Settings, *limits: float) -> Outcome:
        with start_process() as process:
            settings = settings | {"activation_dtype": options.dtype}
            return process.submit(train, options.gcide, settings, *limits).result()

    print("\nOpen words, 32,000 pieces with byte fallback, and closed words")
    ours = run({}, STEPS, math.inf)
    pieces = run({"vocabulary": "sentencepiece", "vocabulary_size": 32_000}, math.inf, ours.seconds)
    closed = run({"byte_fallback": False}, CLOSED_STEPS, math.inf)
    check_target(
        "Bits per byte over SentencePiece's", ours.bits_per_byte / pieces.bits_per_byte, at_most=1
    )
    ratio = ours.seconds_per_megabyte / closed.seconds_per_megabyte
    check_target("Time per byte over the closed vocabulary's", ratio, at_most=1.2)
