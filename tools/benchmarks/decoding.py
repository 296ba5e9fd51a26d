"""Greedy decoding, sampling and beam search, beside a cached PyTorch decoder."""

import argparse
import functools
import pathlib
import tempfile
from typing import Any, NamedTuple

import numpy as np

from mtf_embed.special_tokens import END_ID, FIRST_ORDINARY_ID
from tools.benchmarks.models import BEAMS, load_signature, write_model
from tools.benchmarks.shapes import SIZES, Settings, get_token_counts, sample_zipf_ids
from tools.benchmarks.timing import (
    Workload,
    check_target,
    print_result,
    reset_peak_memory,
    run_benchmark,
    time_command,
)

PROMPT = 8
STEPS = {"small": 48, "large": 64}


class Job(NamedTuple):
    directory: pathlib.Path
    settings: Settings
    rows: int
    steps: int
    temperature: float = 0.0
    beams: int = 1

    @property
    def ids(self) -> np.ndarray:
        return sample_zipf_ids(
            [self.rows, PROMPT], sum(get_token_counts(self.settings)), FIRST_ORDINARY_ID
        )

    @property
    def prompts(self) -> list[str]:
        return [" ".join(f"w{i}" for i in row) for row in self.ids]


def set_up_mtf_embed(job: Job, **values: Any) -> Workload:
    import mtf_embed
    import mtf_embed.compat

    reset_peak_memory()
    model, prompts = mtf_embed.load(job.directory, batch_size=job.rows, **values), job.prompts

    def run_workload() -> list[list[int]]:
        outputs = model.generate_ids(
            prompts, job.steps, job.temperature, beam_size=job.beams, seed=0
        )
        assert all(len(ids) == job.steps for ids in outputs)
        return outputs

    return run_workload


def set_up_export(job: Job) -> Workload:
    import mtf_embed.compat  # noqa: F401

    reset_peak_memory()
    inputs = {"ids": job.ids, "max_tokens": job.steps}
    if job.beams > 1:
        return functools.partial(load_signature(job.directory, "beam_search"), **inputs)
    inputs |= {"temperature": job.temperature, "top_k": 0, "top_p": 1.0, "seed": 0}
    return functools.partial(load_signature(job.directory, "generate"), **inputs)


def set_up_pytorch(job: Job) -> Workload:
    import torch

    from tools.benchmarks.torch_decoder import TorchDecoder

    reset_peak_memory()
    decoder = TorchDecoder(job.settings, dict(np.load(job.directory / "weights.npz")))
    ids = torch.from_numpy(np.insert(job.ids, 0, END_ID, axis=1)).long()

    @torch.inference_mode()
    def run_workload() -> list[list[int]]:
        if job.beams > 1:
            return decoder.beam_search(ids, job.steps, job.beams).tolist()
        return decoder.sample(ids, job.steps, job.temperature).tolist()

    return run_workload


def _list_command_flags(job: Job) -> list[str]:
    (job.directory / "prompts.txt").write_text("\n".join(job.prompts))
    flags = {
        "model_dir": job.directory,
        "input_file": job.directory / "prompts.txt",
        "max_tokens": job.steps,
        "temperature": job.temperature,
        "beam_size": job.beams,
        "gin_param": f"batch_size={job.rows}",
    }
    return [f"--{name}={value}" for name, value in flags.items()]


def _compare(title: str, job: Job, target: float, rounds: int) -> None:
    forms = {"mtf_embed": set_up_mtf_embed, "export": set_up_export, "PyTorch": set_up_pytorch}
    implementations = {name: functools.partial(form, job) for name, form in forms.items()}
    ours, export, peer = run_benchmark(title, implementations, rounds).values()
    print_result(
        "command, with its start-up", time_command("generate", *_list_command_flags(job)), ours
    )
    check_target("Speed over PyTorch", peer.seconds / ours.seconds, target)
    check_target("The export's time", export.seconds / ours.seconds, at_most=1.2)
    if not job.temperature:
        print(f"  Same tokens: {np.mean(np.equal(ours.value, peer.value)):.1%}")


def main(options: argparse.Namespace) -> None:
    for size, shape in SIZES.items():
        with tempfile.TemporaryDirectory() as temporary_directory:
            settings = shape | {"activation_dtype": options.dtype}
            zipf, peaked = (
                pathlib.Path(temporary_directory, "zipf"),
                pathlib.Path(temporary_directory, "sharp"),
            )
            for strategy, directory, choice, targets in [
                ("Sampling", zipf, {"temperature": 1.0}, {1: 2, 16: 5}),
                ("Greedy, tails evaluated", zipf, {}, {1: 1.2, 16: 1.2}),
                ("Greedy, head only", peaked, {}, {1: 1.2, 16: 1.2} if size == "large" else {}),
                (f"{BEAMS} beams", zipf, {"beams": BEAMS}, {4: 2}),
            ]:
                for rows, target in targets.items():
                    title = (
                        f"{strategy}, {size}, batch {rows}, {STEPS[size]} steps, {options.dtype}"
                    )
                    if options.only in title:
                        if not directory.exists():
                            write_model(directory, settings, 0.01 if directory is peaked else 1.0)
                        job = Job(directory, settings, rows, STEPS[size], **choice)
                        _compare(title, job, target if size == "large" else 1, options.rounds)
