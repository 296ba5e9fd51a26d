"""The machine's rate of matmuls, and how many of them a job needs."""

import functools

import numpy as np

from tools.benchmarks.shapes import Settings
from tools.benchmarks.timing import Workload, run_benchmark

SIDE = 2048


def _set_up_tensorflow(dtype: str) -> Workload:
    from mtf_embed.compat import tf2

    x = tf2.random.normal([SIDE, SIDE], dtype=dtype)
    return lambda: len(x @ x)


def _set_up_pytorch(dtype: str) -> Workload:
    import torch

    x = torch.randn(SIDE, SIDE, dtype=getattr(torch, dtype))
    return lambda: len(x @ x)


@functools.cache
def _measure_peak_flops(dtype: str) -> float:
    libraries = {"TensorFlow": _set_up_tensorflow, "PyTorch": _set_up_pytorch}
    implementations = {
        name: functools.partial(run_workload, dtype) for name, run_workload in libraries.items()
    }
    results = run_benchmark(
        f"A matmul of two {SIDE} x {SIDE} matrices, {dtype}", implementations, 5
    )
    return 2 * SIDE**3 / min(result.seconds for result in results.values())


def print_mfu(operations: float, seconds: float, dtype: str) -> None:
    rate = _measure_peak_flops(dtype)
    print(f"  MFU at the machine's {rate / 1e9:.0f} GFLOP/s: {operations / seconds / rate:.0%}")


def count_forward_flops(settings: Settings, targets: np.ndarray) -> float:
    """The least that the matmuls need: nothing for masked attention or for unused tails."""
    width, length = settings["d_model"], settings["sequence_length"]
    inner, hidden = settings["num_heads"] * settings["d_kv"], 2 * width * settings["d_ff"]

    def attention(seen: float) -> float:
        return 4 * width * inner + 2 * inner * seen

    per_token = {
        "drd": hidden,
        "moe": 2 * hidden,
        "att": attention(length / 2),
        "enc_att": attention(length),
        "local_att": attention(settings.get("local_attention_window_size", 0)),
        "compressed_att": attention(length / 2 / settings.get("compression_factor", 1)),
    }
    encoder = [kind.replace("att", "enc_att") for kind in settings.get("encoder_layers", [])]
    head, *tails = settings["clusters"]
    start = head["token_count"]
    total = targets.size * (
        sum(map(per_token.get, encoder + settings["decoder_layers"])) + start * width
    )
    for tail in tails:
        tokens = np.sum((targets >= start) & (targets < start + tail["token_count"]))
        total += tokens * tail["embedding_size"] * (tail["token_count"] + 2 * width)
        start += tail["token_count"]
    return 2.0 * total


def count_step_flops(settings: Settings, targets: np.ndarray) -> float:
    return 3 * count_forward_flops(settings, targets)
