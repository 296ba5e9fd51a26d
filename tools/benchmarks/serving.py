"""The server under 16 clients, its memory over 10,000 requests, and that of long documents."""

import argparse
import contextlib
import functools
import http.client
import json
import pathlib
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mtf_embed.special_tokens import FIRST_ORDINARY_ID
from tools.benchmarks.models import format_ids, write_model
from tools.benchmarks.shapes import SIZES, get_token_counts, sample_zipf_ids
from tools.benchmarks.timing import (
    Workload,
    check_target,
    get_resident_megabytes,
    run_benchmark,
    time_command,
)

CLIENT_COUNT, PROMPT_COUNT, NEW_TOKENS, REQUEST_COUNT = 16, 64, 32, 10_000


@contextlib.contextmanager
def start_server(directory: pathlib.Path) -> Iterator[tuple[int, int]]:
    """Yields its process id and its port."""
    command = [sys.executable, "-m", "mtf_embed", "serve", f"--model_dir={directory}", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        try:
            yield (
                job.pid,
                int(next(filter(None, (re.search(r"port (\d+)", x) for x in job.stderr)))[1]),
            )
        finally:
            job.terminate()


def make_clients(port: int) -> Callable[[list[Any]], list[tuple[int, bytes]]]:
    """Returns a function that posts requests, from clients that each wait for their response."""
    pool = ThreadPoolExecutor(CLIENT_COUNT)

    def post(body: Any) -> tuple[int, bytes]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(
                "POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"}
            )
            response = connection.getresponse()
            return response.status, response.read()

    return lambda bodies: list(pool.map(post, bodies))


def set_up_python(directory: pathlib.Path, prompts: list[str]) -> Workload:
    import mtf_embed

    return functools.partial(mtf_embed.load(directory).generate, prompts, NEW_TOKENS, 0)


def set_up_clients(port: int, prompts: list[str]) -> Workload:
    post_all = make_clients(port)
    bodies = [{"prompt": x, "max_tokens": NEW_TOKENS, "temperature": 0} for x in prompts]
    return lambda: [json.loads(x)["choices"][0]["text"].strip() for _, x in post_all(bodies)]


def measure_throughput(size: str, directory: pathlib.Path, rounds: int) -> None:
    ids = sample_zipf_ids([PROMPT_COUNT, 8], sum(get_token_counts(SIZES[size])), FIRST_ORDINARY_ID)
    prompts = list(map(format_ids, ids))
    with start_server(directory) as (_, port):
        implementations = {
            "one Python call": functools.partial(set_up_python, directory, prompts),
            f"{CLIENT_COUNT} clients": functools.partial(set_up_clients, port, prompts),
        }
        title = f"{PROMPT_COUNT} prompts, {NEW_TOKENS} greedy tokens each, {size}"
        python, server = run_benchmark(title, implementations, rounds).values()
    check_target(
        "The server's fraction", python.seconds / server.seconds, 0.7 if size == "large" else 0.3
    )
    print(f"  Same outputs: {sum(map(str.__eq__, python.value, server.value))}")


def measure_server_memory(directory: pathlib.Path) -> None:
    generator = random.Random(0)
    kinds = [
        {"temperature": 0},
        {"top_p": 0.9},
        {"top_k": 9},
        {"stream": True},
        {"stop": "w3 "},
        {"n": 2},
    ]
    kinds += [{"echo": True, "logprobs": 2}, {"max_tokens": -1}, {"prompt": [10**9]}]

    def make_body() -> dict[str, Any]:
        prompt = format_ids(generator.choices(range(3, 10_000), k=generator.randrange(90)))
        return {"prompt": prompt, "max_tokens": generator.randrange(8)} | generator.choice(kinds)

    with start_server(directory) as (pid, port):
        post_all, sizes = make_clients(port), []
        for _ in range(10):
            bodies = [make_body() for _ in range(REQUEST_COUNT // 10)]
            for body, (status, _) in zip(bodies, post_all(bodies), strict=True):
                assert status == (
                    400 if body["max_tokens"] < 0 or body["prompt"] == [10**9] else 200
                )
            sizes.append(get_resident_megabytes("VmRSS", pid))
    print(f"\nThe server's MB after each {REQUEST_COUNT // 10:,} requests:", *map(round, sizes))
    check_target("Growth over the second half", sizes[-1] / sizes[4], at_most=1.03)


def measure_document_memory(directory: pathlib.Path) -> None:
    print("\nOne line of 100,000 tokens, and one of 1,000,000")
    paths = [directory / f"{count}.txt" for count in (100_000, 1_000_000)]
    for path in paths:
        path.write_text(format_ids(sample_zipf_ids([int(path.stem)], 10_000, FIRST_ORDINARY_ID)))
    for arguments in ["eval", "--stride=32"], ["score", "--noper_token"], ["score"]:
        short, long = (
            time_command(*arguments, f"--model_dir={directory}", f"--input_file={x}") for x in paths
        )
        title = f"{' '.join(arguments)}, over {short.megabytes:.0f} MB"
        check_target(title, long.megabytes / short.megabytes, at_most=1.1)


def main(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        root, jobs = pathlib.Path(temporary_directory), {}
        for size, shape in SIZES.items():
            settings = shape | {"activation_dtype": options.dtype, "batch_size": CLIENT_COUNT}
            write_model(root / size, settings, has_export=False)
            jobs[f"clients, {size}"] = functools.partial(
                measure_throughput, size, root / size, options.rounds
            )
        jobs["server memory"] = functools.partial(measure_server_memory, root / "small")
        jobs["document memory"] = functools.partial(measure_document_memory, root / "small")
        for title, job in jobs.items():
            if options.only in title:
                job()
