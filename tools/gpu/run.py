"""Checks the kernels and layers, trains on real text, and times the benchmarks: python BUNDLE"""

import argparse
import functools
import itertools
import json
import lzma
import multiprocessing
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from tools.gpu import benchmarks, layer_checks
from tools.gpu.jobs import list_jobs

SECTIONS = "kernels", "layers", "text", "benchmarks"
_MAX_PROCESSES = 8


def check_kernel(name: str, dtype: str) -> tuple[bool, str]:
    import jax

    from mtf_embed.runtime.devices import get_backend
    from tools.gpu.kernel_checks import CASES, TOLERANCES, measure_error

    error = measure_error(CASES[name](), get_backend(jax.devices()[0]), dtype)
    return error < TOLERANCES[dtype], f"{name}, {dtype}: error {error:.1e}"


def check_layers(directory: pathlib.Path, name: str, dtype: str) -> tuple[bool, str]:
    expected = json.loads((directory / "expected.json").read_text())[name]
    options = {"program_dir": directory / f"{name}_{dtype}", "activation_dtype": dtype}
    with tempfile.TemporaryDirectory() as temporary_directory:
        arguments = name, directory / "corpus.jsonl", pathlib.Path(temporary_directory, "model")
        actual = layer_checks.run_model(*arguments, **options)
        is_exact = layer_checks.is_resume_exact(*arguments, **options)
    error = np.abs(np.divide(actual["losses"], expected["losses"]) - 1).max()
    has_same_tokens = actual["ids"] == expected["ids"]
    is_correct = error < layer_checks.TOLERANCES[dtype] and (has_same_tokens or dtype != "float32")
    return is_correct, (
        f"{name}, {dtype}: error {error:.1e}, same tokens: {has_same_tokens}, "
        f"bit-exact resume: {is_exact}"
    )


def run_checks(checks: Iterable[Callable[[], tuple[bool, str]]]) -> bool:
    """In several processes, since compiling takes most of the time."""
    process_count, all_pass = min(os.cpu_count() or 1, _MAX_PROCESSES), True
    with ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn")) as pool:
        for check, future in [(check, pool.submit(check)) for check in checks]:
            error = future.exception()
            passes, report = (False, f"{check}: {error!r:.1000}") if error else future.result()
            print(f"  {'ok' if passes else 'FAILED':<7}{report}", flush=True)
            all_pass &= passes
    return all_pass


def train_on_text(directory: pathlib.Path, steps: int) -> bool:
    """Through the commands, each in a new process."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        for path in directory.glob("*.xz"):
            pathlib.Path(temporary_directory, path.stem).write_bytes(
                lzma.decompress(path.read_bytes())
            )
        common = ["--model_dir=model", f"--program_dir={directory / 'programs'}"]
        training = ["train", "--train_file=train.txt", f"--gin_file={directory / 'settings.gin'}"]
        generating = ["generate", "--prompt=A kind of", "--seed=0", "--max_tokens=30"]
        for arguments in [
            [*training, f"--steps={steps // 2}"],
            [*training, f"--steps={steps}", "--valid_file=valid.txt"],
            ["eval", "--input_file=valid.txt"],
            generating,
        ]:
            started, command = (
                time.perf_counter(),
                [sys.executable, "-m", "mtf_embed", *arguments, *common],
            )
            result = subprocess.run(
                command, cwd=temporary_directory, capture_output=True, text=True
            )
            output = result.stderr[-2000:] if result.returncode else result.stdout.strip()
            print(f"  {arguments[0]}, {time.perf_counter() - started:.1f} s: {output}", flush=True)
            if result.returncode:
                return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=pathlib.Path)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument(
        "--only", default="", help="Runs the benchmarks that have this in their name."
    )
    parser.add_argument("--steps", type=int, default=1000, help="Of training on the text.")
    parser.add_argument(
        "--peak_tflops", type=float, default=989, help="For MFU. Default: an H100's."
    )
    parser.add_argument("--profile", action="store_true", help="Prints the time of each kernel.")
    parser.add_argument("--skip_pytorch", action="store_true")
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The processes share the GPU.
    bundle, checks = options.bundle, []
    if "layers" in options.sections:
        cases = itertools.product(layer_checks.MODELS, layer_checks.TOLERANCES)
        checks += [functools.partial(check_layers, bundle / "layers", *case) for case in cases]
    if "kernels" in options.sections:
        from tools.gpu.kernel_checks import CASES, TOLERANCES

        checks += [
            functools.partial(check_kernel, *x) for x in itertools.product(CASES, TOLERANCES)
        ]
    all_pass = run_checks(checks)
    if "text" in options.sections:
        all_pass &= train_on_text(bundle / "text", options.steps)
    if "benchmarks" in options.sections:
        jobs = list_jobs(json.loads((bundle / "bundle.json").read_text())["is_small"])
        rows = [
            benchmarks.run_job(name, job, bundle / "benchmarks" / name, options)
            for name, job in jobs.items()
            if options.only in name
        ]
        print(
            "\n| Work | mtf_embed | PyTorch | Speed | Must | Goal | MFU |",
            "| --- " * 7 + "|",
            *rows,
            sep="\n",
        )
    sys.exit(not all_pass)


if __name__ == "__main__":
    main()
