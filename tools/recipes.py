"""Trains a shipped recipe and measures its quality: python -m tools.recipes NAME DATA RUN

For the Penn Treebank, DATA holds train.txt, valid.txt and test.txt; for Multi30k, the same names
with .en and .de, tokenized. RUN receives the model, and the same command resumes it.
"""

import argparse
import logging
import pathlib
import time

import sacrebleu

import mtf_embed

BEAM_SIZE = 5


def train(run_directory: pathlib.Path, *files: pathlib.Path, **options: object) -> None:
    started = time.perf_counter()
    steps = mtf_embed.train(run_directory / "model", *files, **options)["steps"]
    print(f"At step {steps:,} after {(time.perf_counter() - started) / 60:.1f} minutes.")


def run_ptb(data: pathlib.Path, run_directory: pathlib.Path, split: str, **options: object) -> None:
    train(run_directory, data / "train.txt", data / "valid.txt", **options)
    model, path = mtf_embed.load(run_directory / "model", checkpoint="best"), data / f"{split}.txt"
    for stride in model.config.sequence_length, model.config.sequence_length // 4:
        perplexity = model.evaluate(path, stride=stride)["perplexity"]
        print(f"Perplexity on {split}, stride {stride}: {perplexity:.1f}")


def run_multi30k(
    data: pathlib.Path, run_directory: pathlib.Path, split: str, **options: object
) -> None:
    def read_sides(name: str) -> list[list[str]]:
        return [(data / f"{name}.{x}").read_text("utf-8").splitlines() for x in ("en", "de")]

    run_directory.mkdir(parents=True, exist_ok=True)
    for name in "train", "valid":
        rows = map("\t".join, zip(*read_sides(name), strict=True))
        (run_directory / f"{name}.tsv").write_text("\n".join(rows), "utf-8")
    train(run_directory, run_directory / "train.tsv", run_directory / "valid.tsv", **options)
    english, german = read_sides(split)
    translations = mtf_embed.load(run_directory / "model").generate(english, beam_size=BEAM_SIZE)
    print(
        f"On {split}:", sacrebleu.corpus_bleu(translations, [german], tokenize="none", force=True)
    )


RECIPES = {
    "ptb": run_ptb,
    "ptb_default": run_ptb,
    "ptb_long": run_ptb,
    "multi30k": run_multi30k,
    "multi30k_long": run_multi30k,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=RECIPES)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("run_directory", type=pathlib.Path)
    parser.add_argument("--split", choices=["valid", "test"], default="test")
    parser.add_argument("--gin_param", action="append", default=[])
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("mtf_embed").setLevel(logging.INFO)
    RECIPES[options.name](
        options.data,
        options.run_directory,
        options.split,
        gin_file=options.name,
        gin_param=options.gin_param,
    )


if __name__ == "__main__":
    main()
