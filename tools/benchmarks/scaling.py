"""Time and memory at ten times the vocabulary, the batch and the decoded length."""

import argparse
import functools
import pathlib
import tempfile

from tools.benchmarks import decoding, training
from tools.benchmarks.flops import count_forward_flops, count_step_flops
from tools.benchmarks.models import write_model
from tools.benchmarks.shapes import SMALL, get_token_counts, sample_zipf_ids
from tools.benchmarks.timing import Implementation, check_target, run_benchmark


def _compare(
    title: str,
    baseline: Implementation,
    scaled: Implementation,
    rounds: int,
    flop_ratio: float = 10,
) -> None:
    """`flop_ratio` is printed, and does not change the targets."""
    title = f"10x the {title}, which is {flop_ratio:.1f}x the work"
    one, ten = run_benchmark(title, {"1x": baseline, "10x": scaled}, rounds).values()
    check_target("Growth of time", ten.seconds / one.seconds, at_most=11)
    check_target("Growth of memory", ten.megabytes / one.megabytes, at_most=11)


def _count_decoding_flops(job: decoding.Job) -> float:
    """A later token attends to more of them, so this grows faster than their number."""
    ids = sample_zipf_ids([job.rows, job.steps], sum(get_token_counts(job.settings)))
    length = 2 * decoding.PROMPT + job.steps  # Twice what the average token attends to.
    return count_forward_flops(job.settings | {"sequence_length": length}, ids)


def main(options: argparse.Namespace) -> None:
    def step(**values: object) -> Implementation:
        return functools.partial(training.set_up_mtf_embed, settings | values)

    settings = SMALL | {"activation_dtype": options.dtype}
    models = [
        settings | training.make_clusters((2000, 128), (18_000, 32), (words - 20_000, 32))
        for words in (267_735, 2_677_350)
    ]
    # More of a larger vocabulary's tokens fall in its last tail.
    less, more = (count_step_flops(x, training.make_batch(x)["targets"]) for x in models)
    vocabularies = (step(**model) for model in models)
    _compare("vocabulary, from 267,735 words", *vocabularies, options.rounds, more / less)
    _compare("batch, from 2,048 tokens", step(batch_size=32), step(batch_size=320), options.rounds)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = pathlib.Path(temporary_directory, "model")
        write_model(directory, settings | {"sequence_length": 1024})
        jobs = [decoding.Job(directory, settings, 4, steps, 1.0) for steps in (100, 1000)]
        lengths = (functools.partial(decoding.set_up_mtf_embed, job) for job in jobs)
        less, more = map(_count_decoding_flops, jobs)
        _compare("decoded length, from 100 tokens", *lengths, options.rounds, more / less)
