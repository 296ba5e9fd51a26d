"""Saving and restoring the weights with Adam's state, beside `torch.save` and `torch.load`."""

import argparse
import functools
import pathlib
import tempfile

from tools.benchmarks.shapes import SIZES, Settings
from tools.benchmarks.timing import Workload, check_target, reset_peak_memory, run_benchmark
from tools.benchmarks.training import make_trainer


def set_up_mtf_embed(settings: Settings, directory: pathlib.Path, restores: bool) -> Workload:
    trainer = make_trainer(settings, directory)

    def save() -> None:
        trainer.step += 1
        trainer.save()
        trainer.finish()

    save()
    return trainer.restore if restores else save


def set_up_pytorch(settings: Settings, directory: pathlib.Path, restores: bool) -> Workload:
    import torch

    from mtf_embed import Config, Layers
    from mtf_embed.steps.weights import get_weight_shapes

    shapes = get_weight_shapes(Layers(Config(**settings)))
    reset_peak_memory()
    state = {name + kind: torch.randn(shapes[name]) for name in shapes for kind in ("", "m", "v")}

    def save() -> None:
        torch.save(state, directory / "partial.pt")
        (directory / "partial.pt").replace(directory / "state.pt")

    def restore() -> None:
        for name, value in torch.load(directory / "state.pt", mmap=True).items():
            state[name].copy_(value)

    save()
    return restore if restores else save


def main(options: argparse.Namespace) -> None:
    for size, settings in SIZES.items():
        for title in "Saving", "Restoring":
            with tempfile.TemporaryDirectory() as temporary_directory:
                arguments = settings, pathlib.Path(temporary_directory), title == "Restoring"
                forms = {"mtf_embed": set_up_mtf_embed, "PyTorch": set_up_pytorch}
                implementations = {
                    k: functools.partial(form, *arguments) for k, form in forms.items()
                }
                ours, peer = run_benchmark(
                    f"{title}, {size}", implementations, options.rounds
                ).values()
            check_target("Speed over PyTorch", peer.seconds / ours.seconds, 1)
