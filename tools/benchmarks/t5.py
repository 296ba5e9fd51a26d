"""Imported T5 models: agreement with transformers, and speed beside it and CTranslate2."""

import argparse
import functools
import pathlib
import tempfile

import numpy as np

from tools.benchmarks.timing import Workload, check_target, run_benchmark

TIMED, CHECKED = "google-t5/t5-small", ["google-t5/t5-small", "google/flan-t5-small"]
BATCH, MAX_TOKENS = 16, 64


def _split_batches(texts: list[str]) -> list[list[str]]:
    return [texts[start : start + BATCH] for start in range(0, len(texts), BATCH)]


def set_up_mtf_embed(directory: pathlib.Path, texts: list[str], beams: int) -> Workload:
    import mtf_embed

    model = mtf_embed.load(directory, batch_size=BATCH, length_penalty=0.0)
    return lambda: [
        ids
        for batch in _split_batches(texts)
        for ids in model.generate_ids(batch, MAX_TOKENS, beam_size=beams)
    ]


def _load_transformers(name: str) -> tuple:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.T5ForConditionalGeneration.from_pretrained(name, dtype="float32")
    return transformers.AutoTokenizer.from_pretrained(name), model.eval().requires_grad_(False)


def set_up_transformers(name: str, texts: list[str], beams: int) -> Workload:
    tokenizer, model = _load_transformers(name)
    options = {"num_beams": beams, "length_penalty": 0.0} if beams > 1 else {}

    def translate(batch: list[str]) -> list[list[int]]:
        inputs = tokenizer(batch, padding=True, return_tensors="pt")
        rows = model.generate(**inputs, max_new_tokens=MAX_TOKENS, **options)[:, 1:].tolist()
        return [ids[: ids.index(1) + 1] if 1 in ids else ids for ids in rows]

    return lambda: [ids for batch in _split_batches(texts) for ids in translate(batch)]


def set_up_ctranslate2(directory: pathlib.Path, texts: list[str], beams: int) -> Workload:
    import os

    import ctranslate2

    tokenizer, _ = _load_transformers(TIMED)
    ctranslate2.converters.TransformersConverter(TIMED).convert(str(directory), force=True)
    translator = ctranslate2.Translator(
        str(directory), compute_type="float32", intra_threads=os.cpu_count()
    )

    def translate(batch: list[str]) -> list[list[int]]:
        results = translator.translate_batch(
            list(map(tokenizer.convert_ids_to_tokens, tokenizer(batch).input_ids)),
            beam_size=beams,
            length_penalty=0.0,
            max_decoding_length=MAX_TOKENS,
            return_end_token=True,
        )
        return [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]

    return lambda: [ids for batch in _split_batches(texts) for ids in translate(batch)]


def _check_agreement(name: str, directory: pathlib.Path, texts: list[str]) -> None:
    import mtf_embed

    ours, theirs = set_up_mtf_embed(directory, texts, 1)(), set_up_transformers(name, texts, 1)()
    loaded, (tokenizer, model) = mtf_embed.load(directory), _load_transformers(name)
    pairs = list(zip(texts, map(loaded.vocabulary.decode, ours), strict=True))
    errors = []
    for (text, target), score in zip(pairs, loaded.score(pairs), strict=True):
        inputs = tokenizer(text, text_target=target, return_tensors="pt")
        expected = model(**inputs).logits[0].log_softmax(-1).gather(1, inputs.labels.T)[:, 0]
        errors.append(np.abs(expected.numpy() - score["token_log_probs"]).max())
    print(f"\n{name} against transformers")
    check_target("Same greedy outputs", sum(map(list.__eq__, ours, theirs)), len(texts))
    check_target("Largest difference in a log-probability", max(errors), at_most=1e-3)


def main(options: argparse.Namespace) -> None:
    if options.sentences is None:
        print("\nSkipping t5: it needs --sentences.")
        return
    import mtf_embed

    lines = options.sentences.read_text(encoding="utf-8").splitlines()
    texts = [f"translate English to German: {line}" for line in lines]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directories = {
            name: mtf_embed.import_t5(name, pathlib.Path(temporary_directory, name))
            for name in CHECKED
        }
        for beams in 1, 4:
            implementations = {
                "mtf_embed": functools.partial(set_up_mtf_embed, directories[TIMED]),
                "transformers": functools.partial(set_up_transformers, TIMED),
                "CTranslate2": functools.partial(
                    set_up_ctranslate2, pathlib.Path(temporary_directory, "ct2")
                ),
            }
            implementations = {
                k: functools.partial(v, texts[:64], beams) for k, v in implementations.items()
            }
            title = f"{TIMED}: 64 sentences in batches of {BATCH}, {beams} beam(s), float32"
            ours, peer, fastest = run_benchmark(title, implementations, options.rounds).values()
            check_target("Speed over transformers", peer.seconds / ours.seconds, 2)
            check_target("Speed over CTranslate2", fastest.seconds / ours.seconds, 1)
            same = [sum(map(list.__eq__, ours.value, other.value)) for other in (peer, fastest)]
            print(f"  Same outputs as transformers: {same[0]}; as CTranslate2: {same[1]}")
        for name, directory in directories.items():
            _check_agreement(name, directory, texts[:200])
