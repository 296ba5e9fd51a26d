"""From a new process to the first step and to the first token, beyond TensorFlow's import."""

import argparse
import pathlib
import statistics
import tempfile

from tools.benchmarks.models import write_model
from tools.benchmarks.shapes import MODEL
from tools.benchmarks.timing import check_target, time_python_process

_FROM_EXPORT = """
import sys, tensorflow as tf
inputs = dict(ids=[[5]], max_tokens=1, temperature=1.0, top_k=0, top_p=1.0, seed=0)
model = tf.saved_model.load(sys.argv[1] + "/export")
model.signatures["generate"](**{name: tf.constant(x) for name, x in inputs.items()})
"""
_FROM_PYTHON = "import sys, mtf_embed; mtf_embed.load(sys.argv[1]).generate(['w5'], 1)"


def _list_jobs(directory: pathlib.Path, step: int) -> dict[str, list[str]]:
    command, flag = ["-m", "mtf_embed"], f"--model_dir={directory}"
    return {
        "first step, command": [*command, "train", flag, f"--steps={step}"],
        "first token, command": [*command, "generate", flag, "--prompt=w5", "--max_tokens=1"],
        "first token, Python": ["-c", _FROM_PYTHON, str(directory)],
        "first token, export": ["-c", _FROM_EXPORT, str(directory)],
    }


def main(options: argparse.Namespace) -> None:
    import mtf_embed

    with tempfile.TemporaryDirectory() as temporary_directory:
        demo, large = (
            pathlib.Path(temporary_directory, "demo"),
            pathlib.Path(temporary_directory, "large"),
        )
        mtf_embed.train(demo, gin_file="demo", steps=0)
        mtf_embed.export(demo, demo / "export")
        write_model(large, MODEL)
        times: dict[str, list[float]] = {}
        for step in range(1, options.rounds + 1):
            jobs = {"--help": ["-m", "mtf_embed", "--help"], "import": ["-c", "import tensorflow"]}
            for directory in demo, large:
                jobs |= {
                    f"{directory.name}, {name}": job
                    for name, job in _list_jobs(directory, step).items()
                }
            for name, arguments in jobs.items():
                times.setdefault(name, []).append(time_python_process(*arguments).seconds)
    seconds = {name: statistics.median(values) for name, values in times.items()}
    importing = seconds.pop("import")
    print(f"\nStart-up, where TensorFlow's import takes {importing:.1f} s")
    check_target("Seconds for --help", seconds.pop("--help"), at_most=0.5)
    for name, value in seconds.items():
        print(f"  {name:<30}{value - importing:+8.1f} s")
    more = seconds["demo, first token, command"] - importing
    check_target("More seconds to the demo's first token", more, at_most=3)
