"""Kills training at random moments and resumes it: python -m tools.kill_and_resume [KILLS]

Each run saves at every step, so that many kills land inside a save.
"""

import multiprocessing
import pathlib
import random
import sys
import tempfile
import time

import numpy as np

import mtf_embed
from mtf_embed.storage.checkpoints import list_steps, read_weights

SETTINGS = {
    "gin_file": "tiny",
    "decoder_layers": ["att"],
    "batch_size": 2,
    "steps": 60,
    "save_every": 1,
    "validate_every": 20,
}


def train(directory: pathlib.Path) -> None:
    text = directory.parent / "text.txt"
    mtf_embed.train(directory, text, text, **SETTINGS)


def measure_resume_differences(root: pathlib.Path, kills: int) -> list[float]:
    """For each killed run, how far its last and best weights end from the uninterrupted run's."""
    generator = random.Random(0)
    lines = (" ".join(f"w{generator.randrange(300)}" for _ in range(9)) for _ in range(200))
    (root / "text.txt").write_text("\n".join(lines))
    train(root / "whole")
    context, differences = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["mtf_embed.runtime.placement"])  # Imports TensorFlow once.
    for number in range(kills):
        directory = root / f"killed_{number}"
        job = context.Process(target=train, args=[directory])
        job.start()
        # One kill in five comes while the directory is being set up.
        step = 0 if number % 5 == 2 else generator.randrange(1, SETTINGS["steps"] - 10)
        while job.is_alive() and not (
            directory.exists() and max(list_steps(directory / "checkpoints"), default=0) >= step
        ):
            time.sleep(0.001)
        time.sleep(generator.uniform(0, 0.02))
        job.kill()
        job.join()
        assert job.exitcode == -9, "The run ended before the kill."
        train(directory)
        pairs = [
            [read_weights(run / part) for run in (directory, root / "whole")]
            for part in ("checkpoints", "best")
        ]
        differences.append(max(float(np.abs(a[k] - b[k]).max()) for a, b in pairs for k in b))
    return differences


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        found = measure_resume_differences(
            pathlib.Path(temporary_directory), int(sys.argv[1]) if sys.argv[1:] else 50
        )
    print(f"{found.count(0.0)} of {len(found)} resumed runs ended with exactly the same weights.")
    sys.exit(any(found))
