"""A frozen table of 2.5 GB, and whether memory stays flat."""

import argparse
import os
import pathlib
import tempfile

import numpy as np

from tools.benchmarks.timing import check_target, get_resident_megabytes, time_command

WIDTH = 300


def measure_frozen_table(directory: pathlib.Path) -> None:
    os.environ["XDG_CACHE_HOME"] = str(directory)
    rng, results = np.random.default_rng(0), {}
    vector = rng.standard_normal(WIDTH, np.float32).tobytes()
    (directory / "text").write_text(" ".join(f"w{i}" for i in rng.integers(0, 2_000_000, 50_000)))
    for name, words in ("none", 0), ("tiny", 1000), ("large", 2_100_000):
        with open(directory / f"{name}.bin", "wb") as file:
            file.write(b"%d %d\n" % (words, WIDTH))
            file.writelines(b"w%d %b" % (i, vector) for i in range(words))
        flags = [
            "train",
            f"--model_dir={directory / name}",
            f"--train_file={directory / 'text'}",
            "--gin_file=tiny",
        ]
        if words:
            flags += [
                f"--gin_param=vectors_file={file.name!r}",
                "--gin_param=vectors_mode='frozen'",
            ]
        first = time_command(*flags, "--steps=1").seconds
        seconds = time_command(*flags, "--steps=2").seconds
        megabytes = time_command(*flags, "--steps=50").megabytes
        chunks = (directory / name).glob("checkpoints/step-50/*/c*")
        results[name] = first, seconds, megabytes, sum(x.stat().st_size for x in chunks)
    none, tiny, large = results.values()
    print(f"\nA frozen table of 2.5 GB, whose first start takes {large[0]:.0f} s")
    check_target(
        "More seconds for a second start than without vectors", large[1] - none[1], at_most=5
    )
    check_target("More MB resident than without vectors", large[2] - none[2], at_most=250)
    check_target("The checkpoint's size over a tiny table's", large[3] / tiny[3], at_most=1)


def measure_memory_growth(directory: pathlib.Path) -> None:
    from unittest import mock

    import mtf_embed
    from mtf_embed.training.metrics import MetricsLogger

    record, training, generating = MetricsLogger.record_step, [], []

    def record_memory(*arguments: object) -> None:
        record(*arguments)
        training.append(get_resident_megabytes("VmRSS"))

    with mock.patch.object(MetricsLogger, "record_step", record_memory):
        mtf_embed.train(directory, gin_file="tiny", batch_size=2, min_count=5, steps=5000)
    model = mtf_embed.load(directory)
    for call in range(1000):
        model.generate(["the whale " * (call % 9)] * (1 + call % 5), 10, seed=call)
        generating.append(get_resident_megabytes("VmRSS"))
    print("\nGrowth of resident memory after the first fifth")
    for name, series in ("5,000 steps", training), ("1,000 calls of generate", generating):
        check_target(f"MB over {name}", series[-1] - series[len(series) // 5], at_most=20)


def main(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = pathlib.Path(temporary_directory)
        measure_frozen_table(directory)
        measure_memory_growth(directory / "flat")
