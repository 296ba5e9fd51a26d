"""Runs implementations in turn, each in its own process, and reports time and memory."""

import contextlib
import multiprocessing
import os
import pathlib
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, NamedTuple

Workload = Callable[[], Any]
# Sets up, and returns the work to time. What the work returns is shown, to compare the results.
Implementation = Callable[[], Workload]

# Short work repeats for this many seconds, or waking the threads would be much of its time.
_MIN_ROUND_SECONDS = 0.5

_process: dict[str, Any] = {"baseline": 0.0}


class Result(NamedTuple):
    seconds: float
    megabytes: float
    value: Any


def get_resident_megabytes(field: str, pid: int | str = "self") -> float:
    status = pathlib.Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024 / 1e6


def reset_peak_memory(plus_bytes: float = 0) -> None:
    """The reported peak is the one above what is resident now and `plus_bytes` more."""
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    _process["baseline"] = get_resident_megabytes("VmRSS") + plus_bytes / 1e6


def _warm_up(implementation: Implementation) -> Workload:
    workload = implementation()
    workload()
    return workload


def _time_workload(workload: Workload) -> Result:
    started, values = time.perf_counter(), []
    while (seconds := time.perf_counter() - started) < _MIN_ROUND_SECONDS:
        values.append(workload())
    megabytes = get_resident_megabytes("VmHWM") - _process["baseline"]
    return Result(seconds / len(values), megabytes, values[0])


def start_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _store_state(create: Callable[..., Any], *arguments: Any) -> None:
    _process["state"] = create(*arguments)


def _call_with_state(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(_process["state"], *arguments)


class Worker:
    """A process that keeps a state between calls, until `stack` exits."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._executor = stack.enter_context(start_process())

    def set_up(self, create: Callable[..., Any], *arguments: Any) -> Future[None]:
        """Starts to make the state, `create(*arguments)`."""
        return self._executor.submit(_store_state, create, *arguments)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns `function(state, *arguments)`."""
        time.sleep(0.25)  # Lets the last worker's threads stop spinning.
        return self._executor.submit(_call_with_state, function, *arguments).result()


def run_benchmark(
    title: str, implementations: dict[str, Implementation], rounds: int
) -> dict[str, Result]:
    """Prints each one's median time after a warm-up, also as a multiple of the first one's."""
    runs: dict[str, list[Result]] = {name: [] for name in implementations}
    with contextlib.ExitStack() as stack:
        workers = {name: Worker(stack) for name in implementations}
        # The first may write the weights that the others start from.
        first, *others = implementations
        for group in [first], others:
            for job in [workers[name].set_up(_warm_up, implementations[name]) for name in group]:
                job.result()
        for _ in range(rounds):
            for name, worker in workers.items():
                runs[name].append(worker.call(_time_workload))
    results = {
        name: Result(statistics.median(x.seconds for x in own), own[-1].megabytes, own[0].value)
        for name, own in runs.items()
    }
    print(f"\n{title}")
    for name, result in results.items():
        print_result(name, result, next(iter(results.values())))
    return results


def print_result(name: str, result: Result, first: Result) -> None:
    seconds, megabytes, value = result
    shown = f"{value:.4f}" if isinstance(value, float) else ""
    ratio = seconds / first.seconds
    print(f"  {name:<30}{seconds:9.4f} s{ratio:7.2f}x{megabytes:8.0f} MB  {shown}", flush=True)


def time_python_process(*arguments: str) -> Result:
    """Times a Python process once. It has a small parent, since it inherits that one's peak."""
    with start_process() as process:
        return process.submit(_run_python, *arguments).result()


def _run_python(*arguments: str) -> Result:
    started = time.perf_counter()
    job = subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(job.pid, 0)
    assert status == 0, arguments
    return Result(time.perf_counter() - started, usage.ru_maxrss / 1000, None)


def time_command(*arguments: str) -> Result:
    return time_python_process("-m", "mtf_embed", *arguments)


def check_target(
    what: str, value: float, at_least: float = 0, at_most: float = float("inf")
) -> None:
    target = f"at least {at_least}" if at_least else f"at most {at_most}"
    verdict = "met" if at_least <= value <= at_most else "MISSED"
    print(f"  {what}: {value:.3g} (target {target}: {verdict})", flush=True)
