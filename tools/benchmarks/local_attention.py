"""A stack of `local_att` beside one of `att`, and how it grows with the length."""

import argparse
import functools

from tools.benchmarks.timing import check_target, run_benchmark
from tools.benchmarks.training import LONG, set_up_mtf_embed


def main(options: argparse.Namespace) -> None:
    model = LONG | {"activation_dtype": options.dtype}
    implementations = {
        f"{kind} at {length:,}": functools.partial(
            set_up_mtf_embed,
            model | {"decoder_layers": [kind, "drd"] * 2, "sequence_length": length},
        )
        for kind, length in [("local_att", 8192), ("att", 8192), ("local_att", 32768)]
    }
    map_slices, full, longer = run_benchmark(
        "Training step, window 128", implementations, options.rounds
    ).values()
    check_target("Speed over att", full.seconds / map_slices.seconds, 4)
    check_target("Time at 4x the length", longer.seconds / map_slices.seconds, at_most=4.4)
    check_target("Memory at 4x the length", longer.megabytes / map_slices.megabytes, at_most=4.4)
