"""Rescoring 50-best lists after a context, and top-10 prediction, beside a cached PyTorch."""

import argparse
import collections
import functools
import itertools
import pathlib
import tempfile
import types

import numpy as np

from mtf_embed.special_tokens import END_ID, FIRST_ORDINARY_ID
from tools.benchmarks.models import format_ids, write_model
from tools.benchmarks.shapes import SIZES, Settings, get_token_counts, sample_zipf_ids
from tools.benchmarks.t5 import TIMED
from tools.benchmarks.timing import Workload, check_target, run_benchmark, start_process

LIST_COUNT, LIST_SIZE, CONTEXT_TOKENS, TOP_K = 12, 50, 100, 10
# Each list's context and hypotheses, as ids.
Lists = list[tuple[list[int], list[list[int]]]]


def make_lists(sentences: pathlib.Path, directory: pathlib.Path) -> list[list[list[str]]]:
    """The words of t5-small's best translations of the first `sentences`."""
    import mtf_embed

    model = mtf_embed.load(mtf_embed.import_t5(TIMED, directory), batch_size=1)
    lines = sentences.read_text("utf-8").splitlines()[:LIST_COUNT]
    prompts = [f"translate English to German: {line}" for line in lines]
    results = model.generate_hypotheses(prompts, LIST_SIZE, max_tokens=60)
    return [[x["text"].split() for x in hypotheses] for hypotheses in results]


def assign_ids(lists: list[list[list[str]]], size: int) -> Lists:
    """The words, by frequency, get the distinct ids of a Zipf sample. So do the contexts."""
    counts = collections.Counter(word for hypotheses in lists for x in hypotheses for word in x)
    sample = sample_zipf_ids([100 * len(counts)], size, FIRST_ORDINARY_ID).tolist()
    ids = dict(
        zip(
            (x for x, _ in counts.most_common()),
            sorted([*dict.fromkeys(sample)][: len(counts)]),
            strict=True,
        )
    )
    contexts = sample_zipf_ids([len(lists), CONTEXT_TOKENS], size, FIRST_ORDINARY_ID).tolist()
    return [
        (x, [[ids[word] for word in z] for z in y]) for x, y in zip(contexts, lists, strict=True)
    ]


def set_up_rescoring(directory: pathlib.Path, lists: Lists) -> Workload:
    import mtf_embed

    model = mtf_embed.load(directory)
    texts = [format_ids(x) for _, hypotheses in lists for x in hypotheses]
    contexts = [format_ids(context) for context, hypotheses in lists for _ in hypotheses]
    return lambda: float(np.mean([x["log_prob"] for x in model.score(texts, contexts)]))


def set_up_pytorch_rescoring(
    settings: Settings, directory: pathlib.Path, lists: Lists, is_packed: bool
) -> Workload:
    """The hypotheses are a padded batch on copies of the cache, or one row with a block mask."""
    import torch

    from tools.benchmarks.torch_decoder import TorchDecoder

    model = TorchDecoder(settings, dict(np.load(directory / "weights.npz")))

    def score_list(context: list[int], hypotheses: list[list[int]]) -> torch.Tensor:
        start, longest = len(context), max(map(len, hypotheses)) + 1
        inputs = [torch.tensor([context[-1], *ids]) for ids in hypotheses]
        targets = torch.tensor([id_ for ids in hypotheses for id_ in (*ids, END_ID)])
        cache = model.allocate_cache(1, start + (0 if is_packed else longest))
        model.read(torch.tensor([[END_ID, *context[:-1]]]), 0, cache)
        if is_packed:
            owner = torch.cat([torch.full_like(x, index) for index, x in enumerate(inputs)])
            position = start + torch.cat([torch.arange(len(x)) for x in inputs])
            own = (owner[:, None] == owner) & (position[:, None] >= position)
            mask = torch.nn.functional.pad(own, (start, 0), value=True)

            def update(block: int, *new: torch.Tensor) -> tuple:
                return *(torch.cat(x, 2) for x in zip(cache[block], new, strict=True)), mask

            shared = types.SimpleNamespace(position=position, update=update)
            hidden = model.read_with_cache(torch.cat(inputs)[None], shared)[0]
        else:
            padded = torch.nn.utils.rnn.pad_sequence(inputs, batch_first=True)
            hidden = model.read_all(padded, start, cache.repeat(1, 1, len(inputs), 1, 1, 1))[
                padded > 0
            ]
        return model.softmax(hidden, targets).output.sum()

    @torch.inference_mode()
    def run_workload() -> float:
        return sum(itertools.starmap(score_list, lists)).item() / sum(len(x) for _, x in lists)

    return run_workload


def set_up_prediction(directory: pathlib.Path, ids: list[int]) -> Workload:
    import mtf_embed

    model, contexts = mtf_embed.load(directory), [format_ids(ids[:x]) for x in range(len(ids) + 1)]
    return lambda: sum(model.predict_next_tokens([x], TOP_K)[0][-1]["log_prob"] for x in contexts)


def set_up_pytorch_prediction(
    settings: Settings, directory: pathlib.Path, ids: list[int]
) -> Workload:
    import torch

    from tools.benchmarks.torch_decoder import TorchDecoder

    model = TorchDecoder(settings, dict(np.load(directory / "weights.npz")))

    @torch.inference_mode()
    def run_workload() -> float:
        cache, total = model.allocate_cache(1, len(ids) + 1), 0.0
        for position, id_ in enumerate([END_ID, *ids]):
            hidden = model.read(torch.tensor([[id_]]), position, cache)
            total += model.softmax.log_prob(hidden).topk(TOP_K).values[0, -1].item()
        return total

    return run_workload


def _compare(title: str, implementations: dict, rounds: int, target: float) -> None:
    ours, *peers = run_benchmark(title, implementations, rounds).values()
    check_target("Speed over PyTorch", min(x.seconds for x in peers) / ours.seconds, target)


def main(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        root, words = pathlib.Path(temporary_directory), None
        if options.sentences:
            with start_process() as process:
                words = process.submit(make_lists, options.sentences, root / "t5").result()
        for size, shape in SIZES.items():
            if options.only not in size:
                continue
            settings = shape | {"activation_dtype": options.dtype, "sequence_length": 256}
            directory, id_count, is_large = (
                root / size,
                sum(get_token_counts(settings)),
                size == "large",
            )
            write_model(directory, settings, has_export=False)
            ids = sample_zipf_ids([CONTEXT_TOKENS - 1], id_count, FIRST_ORDINARY_ID).tolist()
            implementations = {
                "mtf_embed": functools.partial(set_up_prediction, directory, ids),
                "PyTorch": functools.partial(set_up_pytorch_prediction, settings, directory, ids),
            }
            _compare(
                f"Top {TOP_K} after each of {CONTEXT_TOKENS} tokens, {size}",
                implementations,
                options.rounds,
                2.5 if is_large else 1,
            )
            if words is None:
                print("\nSkipping rescoring: it needs --sentences.")
                continue
            lists = assign_ids(words, id_count)
            peer = functools.partial(set_up_pytorch_rescoring, settings, directory, lists)
            implementations = {
                "mtf_embed": functools.partial(set_up_rescoring, directory, lists),
                "PyTorch, padded": functools.partial(peer, False),
                "PyTorch, packed": functools.partial(peer, True),
            }
            _compare(
                f"Rescoring {LIST_COUNT} lists of {LIST_SIZE}, {size}",
                implementations,
                options.rounds,
                2 if is_large else 1,
            )
