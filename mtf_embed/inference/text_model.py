"""A trained model of text, which scores, predicts and generates."""

import functools
import itertools
import logging
import math
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from mtf_embed.data.example import Example
from mtf_embed.data.held_out import count_unknown, get_unknown_ids
from mtf_embed.data.offsets import Span
from mtf_embed.data.vocabulary import TextVocabulary
from mtf_embed.errors import UsageError
from mtf_embed.files import Path
from mtf_embed.inference.batch_runner import BatchRunner
from mtf_embed.inference.generation import Generation, Generator
from mtf_embed.inference.generation_options import require_range
from mtf_embed.inference.loaded_model import LoadedModel
from mtf_embed.inference.prediction import ContextReader, TopTokenFinder
from mtf_embed.inference.scoring import Scorer
from mtf_embed.inference.text_encoder import TextEncoder, broadcast_texts, parse_examples
from mtf_embed.runtime.engine import Engine
from mtf_embed.special_tokens import END_ID
from mtf_embed.steps.signatures import ScoreStep

Texts = Iterable[str | tuple[str, str] | Example]
Contexts = str | Iterable[str | None] | None
_log = logging.getLogger(__name__)


class Score(TypedDict):
    log_prob: float
    tokens: int
    unknown_count: int
    token_log_probs: NotRequired[list[float]]
    token_strings: NotRequired[list[str]]
    token_offsets: NotRequired[list[list[int]]]


class ScoredText(NamedTuple):
    summary: Score
    text: str
    log_probs: np.ndarray
    locate_tokens: Callable[[], Iterator[Span]]

    def iterate_spans(self) -> Iterator[Span]:
        return itertools.islice(self.locate_tokens(), len(self.log_probs))

    def to_score(self) -> Score:
        offsets = list(map(list, self.iterate_spans()))
        return self.summary | {
            "token_log_probs": self.log_probs.tolist(),
            "token_offsets": offsets,
            "token_strings": [self.text[start:stop] for start, stop in offsets],
        }


class TextModel(LoadedModel):
    """See docs/inference.md."""

    vocabulary: TextVocabulary

    def __init__(self, engine: Engine, vocabulary: TextVocabulary, checkpoints: Path) -> None:
        super().__init__(engine, vocabulary, checkpoints)
        self.encoder = TextEncoder(self.config, vocabulary)
        self.scorer, self.hidden_scorer = Scorer(engine), Scorer(engine, "hidden_states")
        self.top_token_finder = TopTokenFinder(engine, vocabulary)
        self._context_reader = ContextReader(engine)
        self._field_count = len(self._converter.field_names)

    def score(
        self,
        texts: Texts,
        contexts: Contexts = None,
        include_eos: bool = True,
        stride: int | None = None,
        per_token: bool = True,
    ) -> list[Score]:
        """Scores each text after its context, which is read but not scored.

        A sequence-to-sequence model takes `input<TAB>target` or tuples, and a context is the
        start of a target. A text longer than `sequence_length` is read in windows `stride` apart.
        """
        scored = self.score_compactly(texts, contexts, include_eos, stride)
        return [text.to_score() if per_token else text.summary for text in scored]

    def score_compactly(
        self,
        texts: Texts,
        contexts: Contexts = None,
        include_eos: bool = True,
        stride: int | None = None,
    ) -> Iterator[ScoredText]:
        """`score`, at 4 bytes a token."""
        examples = parse_examples(texts, self._field_count)
        if contexts is None:
            contexts = [example.context for example in examples]
        elif any(example.context is not None for example in examples):
            raise UsageError('Give either a context or records with a "context" field, not both.')
        contexts = broadcast_texts("contexts", contexts, examples)
        ids_by_context = {x: np.array(self.encoder.encode(x), np.int32) for x in set(contexts)}
        context_ids = [ids_by_context[context] for context in contexts]
        encoded = [
            self.encoder.encode_example(*x, include_eos)
            for x in zip(examples, context_ids, strict=True)
        ]
        unknown_ids = get_unknown_ids(self.vocabulary)
        for index, log_probs in enumerate(self.scorer.run(encoded, stride)):
            score: Score = {
                "log_prob": float(log_probs.sum(dtype=np.float64)),
                "tokens": len(log_probs),
                "unknown_count": count_unknown(
                    np.asarray(encoded[index][-1]), unknown_ids, len(self.vocabulary)
                ),
            }
            text = examples[index].fields[-1]
            locate = functools.partial(self.encoder.locate_tokens, text, context_ids[index])
            yield ScoredText(score, text, log_probs, locate)

    def compute_hidden_states(self, texts: Texts, stride: int | None = None) -> list[np.ndarray]:
        """For each text, float32 [tokens, d_model]: the decoder's output after each token."""
        examples = parse_examples(texts, self._field_count)
        encoded = [self.encoder.encode_example(example, [], True) for example in examples]
        return [states[1:] for states in self.hidden_scorer.run(encoded, stride)]

    def get_word_vectors(self, words: Iterable[str]) -> np.ndarray:
        """Float32 [words, d_model]: each word's input embedding, or the mean of its tokens'."""
        examples = parse_examples(words, 1)
        tokens = [self.vocabulary.encode(example.fields[0]) for example in examples]
        for example in (x for x, ids in zip(examples, tokens, strict=True) if not ids):
            raise UsageError(f"{example.location} has no token: {example.fields[0]!r}.")
        counts = np.array(list(map(len, tokens)), np.int64)
        vectors = self.embed_ids([*itertools.chain.from_iterable(tokens)])
        return np.add.reduceat(vectors, counts.cumsum() - counts) / np.float32(counts[:, None])

    def embed_ids(self, ids: Sequence[int]) -> np.ndarray:
        length, names = self.config.sequence_length, self._converter.feature_names
        parts = [np.array(ids[x : x + length], np.int32) for x in range(0, len(ids), length)]
        runner = BatchRunner(self._engine, ScoreStep(output="embeddings"))
        outputs = runner.run_rows([dict.fromkeys(names, part) for part in parts])
        vectors = [x["embeddings"][: len(part)] for x, part in zip(outputs, parts, strict=True)]
        return np.concatenate([np.zeros([0, self.config.d_model], np.float32), *vectors])

    def predict_next_tokens(
        self, contexts: Texts, top_k: int = 10, prefix: str = ""
    ) -> list[list[dict[str, Any]]]:
        """Each context's `top_k` likeliest next tokens among those that start with `prefix`.

        A sequence-to-sequence model takes pairs of an input and the start of its target. A call
        with one context that extends the previous such call's reuses its KV cache.
        """
        require_range("top_k", top_k, 1, math.inf)
        top_k, prefix = (
            min(top_k, len(self.vocabulary)),
            unicodedata.normalize("NFC", prefix).lstrip(),
        )
        encoded = []
        for location, (*sources, context), _ in parse_examples(contexts, self._field_count):
            context_ids = np.array(self.encoder.encode(context), np.int32)
            encoded.append(
                self.encoder.encode_example(Example(location, (*sources, "")), context_ids, True)
            )
        if len(encoded) == 1:
            hidden_states = self._context_reader.read(self._converter.convert_example(encoded[0]))
        else:
            hidden_states = np.array([states[0] for states in self.hidden_scorer.run(encoded)])
        return [
            [{"token": self.vocabulary.get_token_text(id_), "log_prob": x} for id_, x in best]
            for best in self.top_token_finder.find(hidden_states, top_k, prefix)
        ]

    def generate(self, prompts: Texts, *arguments: Any, **options: Any) -> list[str]:
        """Each prompt's new text. It takes the options of `generate_ids`."""
        return list(map(self.decode, self.generate_ids(prompts, *arguments, **options)))

    def generate_ids(
        self,
        prompts: Texts,
        *arguments: Any,
        target_prefix: str | Iterable[str] = "",
        **options: Any,
    ) -> list[list[int]]:
        """Each prompt's new ids, which start with `target_prefix`. See `GenerationOptions`."""
        generator = self.create_generator(*arguments, **options)
        return [
            prefix + x.new_ids
            for prefix, x in self.run_generator(generator, prompts, target_prefix)
        ]

    def generate_hypotheses(
        self,
        prompts: Texts,
        beam_size: int,
        hypothesis_count: int | None = None,
        *,
        target_prefix: str | Iterable[str] = "",
        **options: Any,
    ) -> list[list[dict[str, Any]]]:
        """Beam search's best `hypothesis_count` for each prompt, by default one for each beam."""
        count = beam_size if hypothesis_count is None else hypothesis_count
        generator = self.create_generator(beam_size=beam_size, hypothesis_count=count, **options)
        return [
            [
                {"text": self.decode(prefix + ids), "log_prob": x}
                for ids, x in generation.hypotheses[:count]
            ]
            for prefix, generation in self.run_generator(generator, prompts, target_prefix)
        ]

    def run_generator(
        self, generator: Generator, prompts: Texts, target_prefix: str | Iterable[str] = ""
    ) -> list[tuple[list[int], Generation]]:
        """The ids of each prompt's `target_prefix`, and its finished generation."""
        examples = parse_examples(prompts, 1)
        prefixes = list(
            map(self.encoder.encode, broadcast_texts("target_prefix", target_prefix, examples))
        )
        rows = [
            self.encoder.convert_prompt(x.location, self.encoder.encode(x.fields[0]))
            for x in examples
        ]
        generator.run(generations := generator.start(rows, prefixes))
        if count := sum(x.is_cut_at_limit and not x.is_stopped for x in generations):
            length = self.config.sequence_length
            _log.warning("%d output(s) stopped at the model's sequence_length, %d.", count, length)
        return list(zip(prefixes, generations, strict=True))

    def decode(self, ids: Iterable[int]) -> str:
        return self.vocabulary.decode(id_ for id_ in ids if id_ != END_ID)
