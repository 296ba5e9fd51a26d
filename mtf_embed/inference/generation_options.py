"""The options of a request to generate, and the decoding strategy that they select."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from mtf_embed.config.schema import MAX_SEQUENCE_LENGTH, Config
from mtf_embed.data.converters import get_converter
from mtf_embed.data.tokenizer_json import TokenizerVocabulary
from mtf_embed.data.vocabulary import Vocabulary
from mtf_embed.errors import UsageError
from mtf_embed.inference.stop_strings import encode_stop_strings
from mtf_embed.special_tokens import PAD_ID
from mtf_embed.steps.signatures import Strategy, match_samplers

MAX_BEAM_SIZE, MAX_NGRAM_SIZE = 1024, 1024


def require_range(name: str, value: Any, minimum: float, maximum: float) -> None:
    if value is not None and not minimum <= value <= maximum:
        raise UsageError(f"{name} must be from {minimum} to {maximum}, not {value}.")


@dataclasses.dataclass(frozen=True)
class GenerationOptions:
    """See docs/inference.md for what each does."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    beam_size: int = 1
    seed: int | None = None
    allow_unknown: bool = False
    min_tokens: int = 0
    stop_strings: str | Sequence[str] = ()
    no_repeat_ngram_size: int = 0
    hypothesis_count: int | None = None  # Setting it selects beam search, also with one beam.

    def __post_init__(self) -> None:
        strings = self.stop_strings
        object.__setattr__(
            self, "stop_strings", (strings,) if isinstance(strings, str) else (*strings,)
        )
        encode_stop_strings(self.stop_strings)
        require_range("max_tokens", self.max_tokens, 0, math.inf)
        require_range(
            "min_tokens",
            self.min_tokens,
            0,
            MAX_SEQUENCE_LENGTH if self.max_tokens is None else self.max_tokens,
        )
        require_range("beam_size", self.beam_size, 1, MAX_BEAM_SIZE)
        require_range("hypothesis_count", self.hypothesis_count, 1, self.beam_size)
        require_range("no_repeat_ngram_size", self.no_repeat_ngram_size, 0, MAX_NGRAM_SIZE)
        require_range("temperature", self.temperature, 0, 1e30)
        require_range("top_k", self.top_k, 0, math.inf)
        require_range("seed", self.seed, 0, 2**31 - 1)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UsageError(f"top_p must be in (0, 1], not {self.top_p}.")
        if self.is_beam_search and (self.temperature or self.top_k or (self.top_p or 1) < 1):
            raise UsageError("Beam search does not sample: leave out temperature, top_k and top_p.")

    @property
    def is_beam_search(self) -> bool:
        return self.beam_size > 1 or self.hypothesis_count is not None

    def choose_strategy(self, config: Config) -> tuple[Strategy, dict[str, Any]]:
        """The strategy, and the inputs of its step that all rows share."""
        temperature = self.temperature
        if temperature is None:
            temperature = (
                1.0 if self.top_k or self.top_p else get_converter(config).default_temperature
            )
        top_k, top_p = self.top_k or 0, self.top_p or 1.0
        top_k = top_k if top_k < config.token_count else 0
        matches = match_samplers(temperature, top_k, top_p)
        sampler = "beam" if self.is_beam_search else next(x for x in matches if matches[x])
        max_top_k = get_top_k_capacity(top_k) if sampler == "top_k" else None
        is_constrained = bool(self.min_tokens or self.stop_strings or self.no_repeat_ngram_size)
        return Strategy(sampler, self.beam_size, max_top_k, is_constrained), {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "hypothesis_count": self.hypothesis_count or 1,
            "ngram_size": self.no_repeat_ngram_size,
            "stop_bytes": encode_stop_strings(self.stop_strings),
        }


def get_top_k_capacity(top_k: int, minimum: int = 64) -> int:
    """One program serves every `top_k` up to `minimum`, and another each further power of 4."""
    return max(4 ** (((top_k - 1).bit_length() + 1) // 2), minimum)


def list_blocked_ids(vocabulary: Vocabulary, allow_unknown: bool) -> tuple[int, ...]:
    """The two ids that decoding never chooses. Padding, which it never does, stands for none."""
    # An imported T5 decodes as it does in transformers.
    is_t5 = isinstance(vocabulary, TokenizerVocabulary) and vocabulary.has_t5_ids
    return (() if allow_unknown or is_t5 else vocabulary.unknown_ids) or (PAD_ID, PAD_ID)
