"""The `xla` engine on a CPU: lowering for a pod, start-up on 8 devices, and the step's time."""

import argparse
import functools
import os
import pathlib
import statistics
import tempfile
import time
from unittest import mock

from tools.benchmarks.shapes import SIZES
from tools.benchmarks.timing import (
    Result,
    check_target,
    get_resident_megabytes,
    run_benchmark,
    start_process,
    time_command,
)
from tools.benchmarks.training import set_up_mtf_embed

POD_CLUSTERS = [
    {"token_count": 40_000},
    {"token_count": 160_000, "embedding_size": 1024},
    {"token_count": 600_000, "embedding_size": 256},
]


def lower_pod_step() -> Result:
    """From the gin files to the module that XLA compiles, imports included."""
    started = time.perf_counter()
    from mtf_embed.config.gin_loader import load_settings
    from tools.tpu_lowering import lower_train_step

    text = lower_train_step(load_settings("", ["pod", "tpu_512"], clusters=POD_CLUSTERS))
    return Result(time.perf_counter() - started, get_resident_megabytes("VmHWM"), text.count("\n"))


def measure_pod_lowering() -> None:
    with start_process() as process:
        seconds, megabytes, line_count = process.submit(lower_pod_step).result()
    print(f"\nLowering pod.gin for 512 TPU devices: {line_count:,} lines of StableHLO")
    check_target("Seconds", seconds, at_most=120)
    check_target("GB", megabytes / 1000, at_most=8)


def time_first_step(*flags: str) -> float:
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        mock.patch.dict(os.environ, XDG_CACHE_HOME=temporary_directory),
    ):
        return time_command(
            "train", f"--model_dir={temporary_directory}/model", "--steps=1", *flags
        ).seconds


def measure_first_step(directory: pathlib.Path) -> None:
    (text := directory / "text.txt").write_text(" ".join(f"w{i}" for i in range(20_000)))
    print("\nThe default model's first step, with an empty cache")
    one, *others = (
        time_first_step(f"--train_file={text}", "--gin_param=engine='xla'", f"--mesh_shape={mesh}")
        for mesh in ("batch:1", "batch:8", "batch:2,model:4")
    )
    check_target(f"Time on 8 devices over the {one:.1f} s on one", max(others) / one, at_most=1.5)


def measure_first_token(directory: pathlib.Path, rounds: int) -> None:
    flags = f"--model_dir={directory / 'demo'}", f"--program_dir={directory / 'programs'}"
    compiling = time_command("compile", *flags, "--gin_file=demo").seconds
    time_command("train", *flags, "--gin_file=demo", "--steps=1")
    generating = "generate", *flags, "--prompt=The whale", "--max_tokens=1"
    cold, *warm = (time_command(*generating).seconds for _ in range(rounds + 1))
    print(f"\nThe demo model with --program_dir: compile takes {compiling:.0f} s")
    check_target(
        f"Seconds to the first token ({cold:.1f} with an empty cache)",
        statistics.median(warm),
        at_most=3,
    )


def main(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        jobs = {
            "pod": measure_pod_lowering,
            "first step": functools.partial(measure_first_step, pathlib.Path(temporary_directory)),
            "first token": functools.partial(
                measure_first_token, pathlib.Path(temporary_directory), options.rounds
            ),
        }
        for size, settings in SIZES.items():
            engines = {
                x: functools.partial(set_up_mtf_embed, settings | {"engine": x})
                for x in ("placement", "xla")
            }
            jobs[f"{size} step"] = functools.partial(
                run_benchmark, f"Training step, {size}", engines, options.rounds
            )
        for title, job in jobs.items():
            if options.only in title:
                job()
