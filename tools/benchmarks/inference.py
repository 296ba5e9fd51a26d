"""A file's perplexity and its lines' scores, beside PyTorch."""

import argparse
import functools
import itertools
import pathlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from mtf_embed.special_tokens import END_ID, FIRST_ORDINARY_ID
from tools.benchmarks.flops import count_forward_flops, print_mfu
from tools.benchmarks.models import load_signature, write_model
from tools.benchmarks.shapes import (
    SIZES,
    Settings,
    get_token_counts,
    sample_zipf_ids,
    sample_zipf_lines,
)
from tools.benchmarks.timing import (
    Workload,
    check_target,
    print_result,
    run_benchmark,
    time_command,
)

SHAPES = SIZES | {"length 2,048": SIZES["small"] | {"sequence_length": 2048, "batch_size": 2}}
BATCHES = {"small": 48, "large": 4, "length 2,048": 12}
LINES = {"small": 1600, "large": 200}


def evaluate(directory: pathlib.Path) -> Workload:
    import mtf_embed

    model = mtf_embed.load(directory)
    return lambda: model.evaluate(directory / "stream.txt")["loss"]


def score(directory: pathlib.Path) -> Workload:
    import mtf_embed

    model, lines = mtf_embed.load(directory), (directory / "lines.txt").read_text().splitlines()
    return lambda: float(np.mean([x["log_prob"] for x in model.score(lines)]))


def _make_reader(directory: pathlib.Path) -> Any:
    """Maps a file's name to its lines' ids."""
    words = (directory / "vocabulary.txt").read_text().split()
    id_by_word = {word: index for index, word in enumerate(words)}
    return lambda name: [
        [id_by_word[word] for word in line.split()]
        for line in (directory / name).read_text().splitlines()
    ]


def _make_sorted_batches(lines: list[list[int]], rows: int) -> list[np.ndarray]:
    lines = sorted(lines, key=len)
    groups = (lines[start : start + rows] for start in range(0, len(lines), rows))
    return [np.array(list(itertools.zip_longest(*x, fillvalue=0)), np.int32).T for x in groups]


def set_up_export_scoring(directory: pathlib.Path, rows: int) -> Workload:
    call, read = load_signature(directory, "score"), _make_reader(directory)
    return lambda: float(
        np.concatenate([call(ids=x) for x in _make_sorted_batches(read("lines.txt"), rows)]).mean()
    )


def set_up_pytorch(
    settings: Settings, directory: pathlib.Path, rows: int = 0, overlaps: bool = False, **form: bool
) -> Workload:
    """Scores the lines in batches of `rows`, or without that evaluates the stream.

    If it `overlaps`, two batches run at once, each on half of the cores.
    """
    import torch

    from tools.benchmarks.torch_model import TorchModel, to_tensors

    model, read = (
        TorchModel(settings, np.load(directory / "weights.npz"), **form),
        _make_reader(directory),
    )
    dtype = getattr(torch, settings["activation_dtype"])
    model.weights = {name: weight.detach().to(dtype) for name, weight in model.weights.items()}

    if overlaps:
        torch.set_num_threads(max(torch.get_num_threads() // 2, 1))
    map_batches = ThreadPoolExecutor(2).map if overlaps else map

    @torch.inference_mode()
    def log_prob(ids: np.ndarray) -> float:
        inputs = np.insert(ids[:, :-1], 0, END_ID, axis=1)
        return model.log_probs(to_tensors({"inputs": inputs, "targets": ids})).sum().item()

    def run_workload() -> float:
        lines = [[*ids, END_ID] for ids in read("lines.txt" if rows else "stream.txt")]
        total = sum(
            map_batches(log_prob, _make_sorted_batches(lines, rows or settings["batch_size"]))
        )
        return total / len(lines) if rows else -total / sum(map(len, lines))

    return run_workload


def _compare_evaluation(
    size: str, settings: Settings, directory: pathlib.Path, rounds: int
) -> None:
    shape = [BATCHES[size] * settings["batch_size"], settings["sequence_length"] - 1]
    ids = sample_zipf_ids(shape, sum(get_token_counts(settings)), FIRST_ORDINARY_ID)
    (directory / "stream.txt").write_text("\n".join(" ".join(f"w{i}" for i in row) for row in ids))
    peer, dtype = (
        functools.partial(set_up_pytorch, settings, directory),
        settings["activation_dtype"],
    )
    implementations = {
        "mtf_embed": functools.partial(evaluate, directory),
        "PyTorch": peer,
        "PyTorch, compiled": functools.partial(peer, compiled=True),
        "PyTorch, two at once": functools.partial(peer, overlaps=True),
        "PyTorch, compiled, two at once": functools.partial(peer, compiled=True, overlaps=True),
    }
    title = f"Perplexity, {size}, {ids.size + len(ids):,} tokens, {dtype}"
    ours, *peers = run_benchmark(title, implementations, rounds).values()
    flags = f"--model_dir={directory}", f"--input_file={directory / 'stream.txt'}"
    print_result("command, with its start-up", time_command("eval", *flags), ours)
    speed = min(x.seconds for x in peers) / ours.seconds
    check_target("Speed over the best PyTorch", speed, 1.5 if size == "large" else 1)
    print_mfu(count_forward_flops(settings, ids), ours.seconds, dtype)


def _compare_scoring(size: str, settings: Settings, directory: pathlib.Path, rounds: int) -> None:
    (directory / "lines.txt").write_text(
        "\n".join(sample_zipf_lines(LINES[size], sum(get_token_counts(settings))))
    )
    rows = LINES[size] // 12
    implementations = {
        "mtf_embed": functools.partial(score, directory),
        "export": functools.partial(set_up_export_scoring, directory, rows),
    }
    for count, overlaps in itertools.product([rows // 2, rows, 2 * rows], [False, True]):
        name = f"PyTorch, {'two' if overlaps else 'one'} of {count} rows"
        implementations[name] = functools.partial(
            set_up_pytorch, settings, directory, count, overlaps
        )
    title = f"Scoring, {size}, {LINES[size]:,} lines, {settings['activation_dtype']}"
    ours, export, *peers = run_benchmark(title, implementations, rounds).values()
    flags = f"--model_dir={directory}", f"--input_file={directory / 'lines.txt'}"
    print_result("command, with its start-up", time_command("score", *flags), ours)
    check_target("Speed over the best PyTorch", min(x.seconds for x in peers) / ours.seconds, 1)
    check_target("The export's time", export.seconds / ours.seconds, at_most=1.2)


def main(options: argparse.Namespace) -> None:
    for size, shape in SHAPES.items():
        if options.only not in size:
            continue
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory, settings = (
                pathlib.Path(temporary_directory, "model"),
                shape | {"activation_dtype": options.dtype},
            )
            write_model(directory, settings)
            _compare_evaluation(size, settings, directory, options.rounds)
            if size not in LINES:
                continue
            _compare_scoring(size, settings, directory, options.rounds)
            export, weights = (
                sum(x.stat().st_size for x in directory.glob(pattern) if x.is_file()) / 1e6
                for pattern in ("export/**/*", "weights.npz")
            )
            print(f"  The export has {export:.0f} MB, the weights {weights:.0f} MB.")
