"""Trains the image model beside two baselines: python -m tools.fashion_mnist DATA RUN

DATA holds the four gzipped IDX files of Fashion-MNIST, and RUN receives the results.
"""

import gzip
import lzma
import pathlib
import sys
import time

import numpy as np

import mtf_embed

HELD_OUT = 200


def read_idx(directory: pathlib.Path, part: str) -> dict[str, np.ndarray]:
    images = gzip.decompress((directory / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((directory / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    return {
        "images": np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28),
        "labels": np.frombuffer(labels, np.uint8, offset=8),
    }


def compute_bigram_bits(train: np.ndarray, test: np.ndarray) -> float:
    """Each pixel given the one before, with add-one smoothing."""

    def count_pairs(images: np.ndarray) -> np.ndarray:
        pixels = images.reshape(len(images), -1).astype(np.int32)
        previous = np.pad(pixels[:, :-1], [(0, 0), (1, 0)])
        return np.bincount((previous * 256 + pixels).ravel(), minlength=256**2).reshape(256, 256)

    counts = count_pairs(train) + 1
    return -np.sum(count_pairs(test) * np.log2(counts / counts.sum(1, keepdims=True))) / test.size


def main(source: pathlib.Path, run: pathlib.Path) -> None:
    train, test = read_idx(source, "train"), read_idx(source, "t10k")
    run.mkdir(parents=True, exist_ok=True)
    np.savez(run / "train.npz", **{name: x[:-HELD_OUT] for name, x in train.items()})
    np.savez(run / "valid.npz", **{name: x[-HELD_OUT:] for name, x in train.items()})
    np.savez(run / "test.npz", **test)
    started = time.perf_counter()
    print(mtf_embed.train(run / "model", run / "train.npz", run / "valid.npz", gin_file="image"))
    print(f"Trained for {(time.perf_counter() - started) / 60:.1f} minutes. Test bits a pixel:")

    model, pixels = mtf_embed.load(run / "model", batch_size=20), test["images"]
    print(f"  model        {model.evaluate(run / 'test.npz')['bits_per_dimension']:.3f}")
    print(f"  xz -9        {8 * len(lzma.compress(pixels.tobytes(), preset=9)) / pixels.size:.3f}")
    print(f"  count model  {compute_bigram_bits(train['images'], pixels):.3f}")
    print(model.write_grid(run / "samples.png", seed=0))
    print(model.write_grid(run / "completions.png", run / "test.npz", count=20, seed=0))


if __name__ == "__main__":
    main(*map(pathlib.Path, sys.argv[1:]))
