"""Whole training steps with Adam, beside PyTorch in each of its forms and beside upstream.

We and PyTorch start from the same weights and repeat one batch, so the losses must agree.
"""

import argparse
import functools
import itertools
import pathlib
import tempfile
from typing import Any

import numpy as np

import mtf_embed
from tools.benchmarks import upstream
from tools.benchmarks.flops import count_step_flops, print_mfu
from tools.benchmarks.runs import create_trainer, read_initial_weights, run_train_step, wrap_rows
from tools.benchmarks.shapes import MODEL, SMALL, Settings, get_token_counts, sample_zipf_ids
from tools.benchmarks.timing import Workload, check_target, reset_peak_memory, run_benchmark


def make_clusters(*counts_and_widths: tuple[int, int]) -> Settings:
    return {"clusters": [{"token_count": n, "embedding_size": w} for n, w in counts_and_widths]}


CONSTANT_RATE = {"learning_rate": 1e-4, "warmup_steps": 0, "decay": "none"}
BODY = MODEL | make_clusters((2000, 512), (8000, 128))
WINDOWS = {
    "decoder_layers": ["local_att", "drd", "compressed_att", "drd"],
    "local_attention_window_size": 128,
    "compression_factor": 16,
    "batch_size": 1,
}
LONG = BODY | WINDOWS | make_clusters((2000, 256), (8000, 128))
LONG |= {"d_model": 256, "d_ff": 1024, "num_heads": 4, "sequence_length": 8192}
PAIRS = {"encoder_layers": ["att", "drd"] * 2, "decoder_layers": ["att", "enc_att", "drd"] * 2}
EXPERTS = {"decoder_layers": ["att", "moe"] * 2, "balancing_loss": 0.0}
# No kernel or threshold was chosen on these two.
ODD = MODEL | make_clusters((7001, 360), (23_456, 80), (61_003, 24))
ODD |= {"d_model": 360, "d_ff": 1000, "num_heads": 7, "d_kv": 46, "sequence_length": 301}
ODD |= {"decoder_layers": ["att", "drd"] * 3, "batch_size": 5}
FULL_ATTENTION = LONG | {"decoder_layers": ["att", "drd"] * 2, "sequence_length": 3000}
# Each job's settings, and the least speed over PyTorch in float32 and in bfloat16.
JOBS = {
    "large, 267,735 words": (MODEL, 1.1, 1.5),
    "large, 10,000 words": (BODY, 1, 1),
    "large, length 8,192": (LONG, 2, 2),
    "large, encoder-decoder": (BODY | PAIRS, 1, 1),
    "large, experts": (BODY | EXPERTS, 1, 1),
    "small, 100,000 words": (SMALL | make_clusters((4000, 128), (96_000, 32)), 1, 1),
    "small, 10,000 words": (SMALL, 1, 1),
    "small, length 2,048": (SMALL | WINDOWS | {"sequence_length": 2048}, 1, 1),
    "small, encoder-decoder": (SMALL | PAIRS, 1, 1),
    "small, experts": (SMALL | EXPERTS, 1, 1),
    "odd sizes": (ODD, 1, 1),
    "att at length 3,000": (FULL_ATTENTION, 1, 1),
}


def make_batch(settings: Settings) -> dict[str, np.ndarray]:
    size = sum(get_token_counts(settings))
    ids = sample_zipf_ids([2, settings["batch_size"], settings["sequence_length"]], size)
    batch = {"targets": ids[0], "inputs": np.roll(ids[0], 1, 1)}
    return batch | ({"encoder_inputs": ids[1]} if settings.get("encoder_layers") else {})


def make_features(settings: Settings) -> dict[str, np.ndarray]:
    batch = make_batch(settings)
    for prefix in "", "encoder_" * ("encoder_inputs" in batch):
        batch[f"{prefix}segments"] = np.ones_like(batch["targets"])
        batch[f"{prefix}positions"] = np.indices(batch["targets"].shape, np.int32)[1]
    return batch


def make_trainer(settings: Settings, directory: pathlib.Path) -> Any:
    """A trainer that repeats one batch, and saves in `directory`."""
    import mtf_embed.runtime.placement  # Loads TensorFlow before memory is counted.
    from mtf_embed.config.gin_loader import Settings as RunSettings

    config, batch = mtf_embed.Config(**CONSTANT_RATE | settings), make_features(settings)
    rows = [{name: x[i] for name, x in batch.items()} for i in range(config.batch_size)]
    reset_peak_memory()
    return create_trainer(directory, wrap_rows(RunSettings(config), rows))


def set_up_mtf_embed(settings: Settings, directory: pathlib.Path | None = None) -> Workload:
    """Leaves the initial weights in `directory`."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        run = make_trainer(settings, pathlib.Path(temporary_directory))
        if directory:
            np.savez(
                directory / "weights.npz",
                **read_initial_weights(run, pathlib.Path(temporary_directory)),
            )
    return functools.partial(run_train_step, run)


def set_up_pytorch(settings: Settings, directory: pathlib.Path, **form: bool) -> Workload:
    from tools.benchmarks.torch_model import TorchModel, to_tensors

    reset_peak_memory()
    model = TorchModel(settings, np.load(directory / "weights.npz"), **form)
    return functools.partial(
        model.run_train_step, to_tensors(make_batch(settings)), CONSTANT_RATE["learning_rate"]
    )


def check_plan(planned_bytes: int, megabytes: float) -> None:
    planned = planned_bytes / 1e6
    check_target(
        f"Error of the planned {planned:.0f} MB", abs(planned / megabytes - 1), at_most=0.25
    )


def _compare_with_pytorch(name: str, settings: Settings, rounds: int) -> float:
    """Returns our speed over the best form."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        arguments = settings, pathlib.Path(temporary_directory)
        implementations = {"mtf_embed": functools.partial(set_up_mtf_embed, *arguments)}
        for fused, compiled in itertools.product([True, False], [False, True]):
            if fused or settings["sequence_length"] < 8192:
                form = "PyTorch" + ", explicit" * (not fused) + ", compiled" * compiled
                implementations[form] = functools.partial(
                    set_up_pytorch, *arguments, fused=fused, compiled=compiled
                )
        title = f"Training step, {name}, {settings['activation_dtype']}"
        ours, *peers = run_benchmark(title, implementations, rounds).values()
    check_plan(mtf_embed.plan(**CONSTANT_RATE | settings).memory_bytes, ours.megabytes)
    print_mfu(
        count_step_flops(settings, make_batch(settings)["targets"]),
        ours.seconds,
        settings["activation_dtype"],
    )
    return min(peer.seconds for peer in peers) / ours.seconds


def main(options: argparse.Namespace) -> None:
    dtype, is_bfloat16 = {"activation_dtype": options.dtype}, options.dtype == "bfloat16"
    for name, (settings, *targets) in JOBS.items():
        if options.only in name:
            speed = _compare_with_pytorch(name, settings | dtype, options.rounds)
            check_target("Speed over the best PyTorch", speed, targets[is_bfloat16])
    if options.only not in "upstream":
        return
    # Upstream needs half of the machine's memory, so it is timed separately.
    settings = MODEL | CONSTANT_RATE | dtype
    implementations = {
        "mtf_embed": functools.partial(set_up_mtf_embed, settings),
        "upstream": functools.partial(
            upstream.set_up_training_step, settings, make_batch(settings)["targets"]
        ),
    }
    ours, peer = run_benchmark(
        "Training step, 267,735 words", implementations, options.rounds
    ).values()
    check_target("Speed over upstream", peer.seconds / ours.seconds, 4 if is_bfloat16 else 2.5)
