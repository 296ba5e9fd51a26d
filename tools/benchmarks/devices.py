"""Training and greedy decoding on 1, 2 and 4 logical devices, which share the same cores."""

import argparse
import functools
import pathlib
import tempfile

from tools.benchmarks import decoding, training
from tools.benchmarks.models import write_model
from tools.benchmarks.shapes import SIZES
from tools.benchmarks.timing import run_benchmark

_MODEL_RULES = "vocab:model,heads:model,d_ff:model"
MESHES = {
    "1 device": {},
    "2, sharding the batch": {"mesh_shape": "batch:2", "layout": "batch:batch"},
    "2, sharding the model": {"mesh_shape": "model:2", "layout": _MODEL_RULES},
    "4, sharding both": {"mesh_shape": "batch:2,model:2", "layout": f"batch:batch,{_MODEL_RULES}"},
}


def main(options: argparse.Namespace) -> None:
    for size, shape in SIZES.items():
        settings = shape | {"activation_dtype": options.dtype}
        implementations = {
            name: functools.partial(training.set_up_mtf_embed, settings | mesh)
            for name, mesh in MESHES.items()
        }
        run_benchmark(f"Training step, {size}, {options.dtype}", implementations, options.rounds)
        with tempfile.TemporaryDirectory() as temporary_directory:
            job = decoding.Job(
                pathlib.Path(temporary_directory, "model"), settings, 16, decoding.STEPS[size]
            )
            write_model(job.directory, settings)
            implementations = {
                name: functools.partial(decoding.set_up_mtf_embed, job, **mesh)
                for name, mesh in MESHES.items()
            }
            run_benchmark(
                f"Greedy, {size}, batch 16, {options.dtype}", implementations, options.rounds
            )
