"""What 8 microbatches save and cost, and how near `plan` comes to the measured memory."""

import argparse
import functools

from tools.benchmarks.timing import check_target, run_benchmark
from tools.benchmarks.training import CONSTANT_RATE, LONG, check_plan, set_up_mtf_embed

MODEL = LONG | {"decoder_layers": ["att", "drd"] * 4, "sequence_length": 512, "batch_size": 32}


def main(options: argparse.Namespace) -> None:
    import mtf_embed

    whole = MODEL | {"activation_dtype": options.dtype}
    settings = {"1": whole, "8": whole | {"tokens_per_microbatch_per_replica": 2048}}
    implementations = {
        f"{k} microbatch(es)": functools.partial(set_up_mtf_embed, v) for k, v in settings.items()
    }
    results = list(
        run_benchmark("Training step, 32 x 512 tokens", implementations, options.rounds).values()
    )
    activations = []
    for result, values in zip(results, settings.values(), strict=True):
        plan = mtf_embed.plan(**CONSTANT_RATE | values)
        activations.append(result.megabytes - (plan.tensor_bytes - plan.activation_bytes) / 1e6)
        check_plan(plan.memory_bytes, result.megabytes)
    check_target("Cut in activation memory", activations[0] / activations[1], 4)
    check_target("Cost in time", results[1].seconds / results[0].seconds, at_most=1.15)
