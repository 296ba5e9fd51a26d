"""From a text file to a vocabulary and a file of ids, beside Hugging Face's tokenizers; packing."""

import argparse
import functools
import itertools
import pathlib
import tempfile

import numpy as np

from tools.benchmarks.runs import load_data
from tools.benchmarks.shapes import VOCABULARY, sample_zipf_lines
from tools.benchmarks.timing import Workload, check_target, reset_peak_memory, run_benchmark

LINES = 30_000, 300_000
_PEER_BATCH = 4096
_WORDS = {"vocabulary": "whitespace"}


def set_up_mtf_embed(text: pathlib.Path) -> Workload:
    """All that `train` does to a new corpus, which includes its checksum and the clusters' plan."""

    def run_workload() -> None:
        load_data(_WORDS, text)

    reset_peak_memory()
    return run_workload


def set_up_tokenizers(text: pathlib.Path) -> Workload:
    import tokenizers

    def run_workload() -> None:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<unk>"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        trainer = tokenizers.trainers.WordLevelTrainer(vocab_size=VOCABULARY, show_progress=False)
        tokenizer.train([str(text)], trainer)
        with text.open() as lines, tempfile.TemporaryFile() as file:
            while batch := list(itertools.islice(lines, _PEER_BATCH)):
                rows = ([*x.ids, 1] for x in tokenizer.encode_batch_fast(batch))
                np.fromiter(itertools.chain.from_iterable(rows), np.int32).tofile(file)

    reset_peak_memory()
    return run_workload


def set_up_packing(text: pathlib.Path) -> Workload:
    """Builds every row of an epoch, as training does in the background."""
    rows = load_data(_WORDS | {"pack_lines": True}, text).rows
    reset_peak_memory()
    return lambda: float(np.mean([len(rows[i]["targets"]) for i in range(len(rows))]) / 128)


def main(options: argparse.Namespace) -> None:
    results = []
    for count in LINES:
        with tempfile.TemporaryDirectory() as temporary_directory:
            text, lines = (
                pathlib.Path(temporary_directory, "corpus.txt"),
                sample_zipf_lines(count, VOCABULARY),
            )
            text.write_text("\n".join(lines))
            forms = {
                "mtf_embed": set_up_mtf_embed,
                "tokenizers": set_up_tokenizers,
                "packing": set_up_packing,
            }
            implementations = {name: functools.partial(form, text) for name, form in forms.items()}
            title = f"Tokenizing {sum(x.count(' ') + 2 for x in lines):,} tokens"
            ours, peer, packed = run_benchmark(title, implementations, options.rounds).values()
        check_target("Speed over tokenizers", peer.seconds / ours.seconds, 1)
        results.append(ours._replace(seconds=ours.seconds + packed.seconds))
    small, large = results
    check_target("Time at 10x the corpus", large.seconds / small.seconds, at_most=11)
    check_target("Memory at 10x the corpus", large.megabytes / small.megabytes, at_most=11)
