"""Writes all that a GPU machine needs: python -m tools.gpu.bundle BUNDLE CORPUS

CORPUS is a directory with train.txt and valid.txt. This side needs TensorFlow. The other, which
needs only JAX, Triton and PyTorch, runs: python BUNDLE
"""

import argparse
import dataclasses
import importlib.metadata
import json
import lzma
import pathlib
import shutil
import subprocess
import sys
import tempfile

import mtf_embed
from mtf_embed.config.gin_loader import load_settings
from mtf_embed.mesh.layout import Layout
from mtf_embed.runtime.engine import ModelSpec
from mtf_embed.runtime.programs import write_program
from mtf_embed.runtime.xla_lowering import Lowerer
from mtf_embed.steps.signatures import DecodeStep, ScoreStep, Step, Strategy, TrainStep
from tools.gpu import layer_checks
from tools.gpu.jobs import list_jobs

MAX_MEGABYTES = 60
_ROOT = pathlib.Path(__file__).parents[2]
# What running needs beyond JAX, Triton, PyTorch and their own dependencies.
_PACKAGES = [
    *("absl-py", "cut-cross-entropy", "gin-config", "jax-triton", "pillow", "protobuf", "regex"),
    *(
        "annotated-types",
        "pydantic",
        "typing-inspection",
        "sentencepiece",
        "tensorboard",
        "tensorstore",
        "tqdm",
    ),
]


def write_programs(directory: pathlib.Path, model: ModelSpec, steps: list[Step]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    lowerer = Lowerer(model)
    for step in steps:
        write_program(directory, model, step, lowerer.lower(step))


def write_layer_checks(directory: pathlib.Path, text_file: pathlib.Path, names: list[str]) -> None:
    directory.mkdir()
    layer_checks.write_corpus(text_file, corpus := directory / "corpus.jsonl")
    expected = {}
    for name in names:
        with tempfile.TemporaryDirectory() as temporary_directory:
            options = {"engine": "placement", "activation_dtype": "float32"}
            expected[name] = layer_checks.run_model(
                name, corpus, pathlib.Path(temporary_directory), **options
            )
        settings = load_settings(**layer_checks.MODELS[name])
        shape = settings.config.batch_size, settings.config.sequence_length
        strategies = Strategy(), Strategy("beam", layer_checks.BEAM_SIZE)
        steps = [Step(), ScoreStep(shape), *(DecodeStep(shape, x) for x in strategies)]
        for dtype in layer_checks.TOLERANCES:
            model = ModelSpec(settings, Layout({}, {}), dtype, is_training=True)
            write_programs(directory / f"{name}_{dtype}", model, [TrainStep()])
            write_programs(
                directory / f"{name}_{dtype}", dataclasses.replace(model, is_training=False), steps
            )
    (directory / "expected.json").write_text(json.dumps(expected))


def write_text_run(directory: pathlib.Path, corpus: pathlib.Path) -> None:
    """The default model, in bfloat16."""
    directory.mkdir()
    for name in "train.txt", "valid.txt":
        (directory / f"{name}.xz").write_bytes(
            lzma.compress((corpus / name).read_bytes(), preset=2)
        )
    # Named, so that a trial of the bundle on a CPU plans no others.
    clusters = mtf_embed.plan(train_file=corpus / "train.txt", devices="gpu").clusters
    specs = [{"token_count": x.size, "embedding_size": x.width} for x in clusters]
    gin_file = directory / "settings.gin"
    gin_file.write_text(f"activation_dtype = 'bfloat16'\nclusters = {specs}\n")
    with tempfile.TemporaryDirectory() as temporary_directory:
        mtf_embed.compile(
            temporary_directory, directory / "programs", corpus / "train.txt", gin_file=gin_file
        )


def _get_pydantic_core() -> str:
    return next(x for x in importlib.metadata.requires("pydantic") if x.startswith("pydantic-core"))


def download_wheels(directory: pathlib.Path, python_version: str) -> None:
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in (17, 27, 28)]
    command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
    command += [*platforms, "--platform=manylinux2014_x86_64", f"--python-version={python_version}"]
    subprocess.run([*command, f"--dest={directory}", *_PACKAGES, _get_pydantic_core()], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("bundle", type=pathlib.Path, help="A new directory.")
    parser.add_argument("corpus", type=pathlib.Path)
    parser.add_argument("--python_version", default="3.12", help="That of the GPU machine.")
    parser.add_argument("--small", action="store_true", help="Benchmarks that a CPU can run.")
    options = parser.parse_args()
    bundle = options.bundle
    bundle.mkdir(parents=True)
    for name in "mtf_embed", "gin", "tools":
        shutil.copytree(
            _ROOT / name, bundle / "source" / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    shutil.copy(_ROOT / "tools/gpu/bootstrap.py", bundle / "__main__.py")
    download_wheels(bundle / "wheels", options.python_version)
    write_layer_checks(bundle / "layers", options.corpus / "valid.txt", list(layer_checks.MODELS))
    write_text_run(bundle / "text", options.corpus)
    for name, job in list_jobs(options.small).items():
        write_programs(bundle / "benchmarks" / name, job.model, [job.step])
    (bundle / "bundle.json").write_text(json.dumps({"is_small": options.small}))
    megabytes = sum(path.stat().st_size for path in bundle.rglob("*") if path.is_file()) / 1e6
    print(f"{bundle} has {megabytes:.1f} MB (target: under {MAX_MEGABYTES}).")


if __name__ == "__main__":
    main()
