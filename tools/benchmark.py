"""Times mtf_embed beside its peers: python -m tools.benchmark [NAME ...]

The implementations alternate, each in its own process. docs/performance.md has the figures.
"""

import argparse
import importlib
import os
import pathlib
import tempfile

NAMES = [
    *("loss", "training", "local_attention", "microbatches", "devices", "time_to_perplexity"),
    *("inference", "decoding", "t5", "tokenizing", "saving", "start_up", "scaling"),
    *("xla", "resources", "estimator", "open_vocabulary", "rescoring", "serving"),
]


def _has_bfloat16() -> bool:
    from mtf_embed.runtime.placement import has_native_bfloat16

    return has_native_bfloat16()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Default: all of {NAMES}.")
    parser.add_argument("--rounds", type=int, default=5, help="Timed runs of each implementation.")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument(
        "--sentences", type=pathlib.Path, help="For t5, rescoring: Multi30k's test.en."
    )
    parser.add_argument(
        "--gcide", type=pathlib.Path, help="The directory of train.txt and valid.txt."
    )
    parser.add_argument("--only", default="", help="Runs the jobs that have this in their title.")
    options = parser.parse_args()
    if options.dtype == "bfloat16" and not _has_bfloat16():
        parser.error("This CPU only emulates bfloat16, which slows PyTorch far more than us.")
    for name in options.names or NAMES:
        if name not in NAMES:
            parser.error(f"{name} is not one of {NAMES}")
        with tempfile.TemporaryDirectory() as cache:
            os.environ["XDG_CACHE_HOME"] = cache
            importlib.import_module(f"tools.benchmarks.{name}").main(options)


if __name__ == "__main__":
    main()
