"""One choice of a completion: from its prompt to the parts of the response."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mtf_embed.config.schema import Task
from mtf_embed.data.rows import Ids
from mtf_embed.errors import UsageError
from mtf_embed.inference.generation import Generation, Generator
from mtf_embed.inference.text_encoder import parse_examples
from mtf_embed.inference.text_model import TextModel
from mtf_embed.serving import protocol
from mtf_embed.serving.detokenizer import Detokenizer
from mtf_embed.special_tokens import END_ID

_DEFAULT_MAX_TOKENS = 16


@dataclasses.dataclass(eq=False)
class Choice:
    index: int
    request: protocol.CompletionRequest
    generator: Generator
    generation: Generation
    prompt_ids: list[int]
    source: list[Ids]  # A sequence-to-sequence model's input; else empty.
    detokenizer: Detokenizer
    # With `echo`, the prompt's text and the texts of its tokens, until they are reported.
    echo_text: str
    echo_tokens: list[str]
    has_start_token: bool  # The request gave it as an id, so it has an entry without a value.
    is_cancelled: bool = False
    reported_count: int = 0  # Of the new ids.
    text_offset: int = 0
    held_text: str = ""  # What may turn out to be the start of a stop string.

    def get_unreported_ids(self) -> list[int]:
        return (
            self.prompt_ids[: len(self.echo_tokens)]
            + self.generation.new_ids[self.reported_count :]
        )

    def make_fields(self) -> list[Ids]:
        """An example in which only the unreported ids are scored."""
        ids = np.array(self.prompt_ids * (not self.source) + self.generation.new_ids, np.int32)
        ids[: len(ids) - len(self.get_unreported_ids())] *= -1
        return [*self.source, ids]

    def report(
        self, log_probs: list[float] | None, top_log_probs: list[Any] | None
    ) -> dict[str, Any]:
        """The response's entry for all that is new since the last call."""
        generation, new_ids = self.generation, self.generation.new_ids[self.reported_count :]
        tokens = [
            self.detokenizer.push(id_, is_last=generation.is_done and index == len(new_ids))
            for index, id_ in enumerate(new_ids, start=1)
        ]
        text = "".join(tokens).removesuffix("\n" if new_ids[-1:] == [END_ID] else "")
        finish_reason = "stop" if generation.is_stopped else "length"
        entry: dict[str, Any] = {
            "index": self.index,
            "text": self.echo_text + self._trim_stop_strings(text),
            "logprobs": None,
            "finish_reason": finish_reason if generation.is_done else None,
        }
        if log_probs is not None and top_log_probs is not None:
            start = [None] * self.has_start_token
            tokens = [""] * self.has_start_token + self.echo_tokens + tokens
            *offsets, self.text_offset = itertools.accumulate(
                map(len, tokens), initial=self.text_offset
            )
            entry["logprobs"] = {
                "tokens": tokens,
                "token_logprobs": start + log_probs,
                "top_logprobs": start + top_log_probs,
                "text_offset": offsets,
            }
        self.echo_text, self.echo_tokens, self.has_start_token = "", [], False
        self.reported_count += len(new_ids)
        return entry

    def _trim_stop_strings(self, text: str) -> str:
        """Unlike `generate`, this API leaves the stop string out of the text."""
        text, strings = self.held_text + text, self.generator.options.stop_strings
        stop = min((text.index(x) for x in strings if x in text), default=len(text))
        if not self.generation.is_done:
            stop = min(stop, max(len(text) + 1 - max(map(len, strings), default=1), 0))
        self.held_text = text[stop:]
        return text[:stop]


class ChoiceFactory:
    """Checks a request completely, so that a queued choice can't make its batch fail."""

    def __init__(self, model: TextModel) -> None:
        self._model, self._is_seq2seq = model, model.config.task is Task.SEQ2SEQ
        self.make_detokenizer = functools.partial(
            Detokenizer, model.vocabulary, frozenset(model.vocabulary.list_byte_ids())
        )

    def encode(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, str):
            return self._model.encoder.encode(parse_examples([prompt], 1)[0].fields[0])
        size = len(self._model.vocabulary)
        if not all(0 < id_ < size for id_ in prompt):
            raise UsageError(f"Token ids must be from 1 to {size - 1}.")
        return prompt

    def decode_each(self, ids: Sequence[int]) -> list[str]:
        detokenizer = self.make_detokenizer()
        return [detokenizer.push(id_, index == len(ids)) for index, id_ in enumerate(ids, start=1)]

    def _split_prompt(self, prompt: str | list[int], ids: list[int]) -> list[str]:
        """Each token's text, with the spaces before it."""
        if not isinstance(prompt, str):
            return self.decode_each(ids)
        stops = [
            stop
            for _, stop in itertools.islice(self._model.encoder.locate_tokens(prompt, []), len(ids))
        ]
        return [prompt[a:b] for a, b in itertools.pairwise([0, *stops[:-1], len(prompt)])][
            : len(ids)
        ]

    def create_choices(self, request: protocol.CompletionRequest) -> list[Choice]:
        prompts: Any = request.prompt
        if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
            prompts = [prompts]
        if (count := len(prompts) * (request.n or 1)) > protocol.MAX_CHOICES:
            raise UsageError(
                f"The request has {count} choices, but the limit is {protocol.MAX_CHOICES}."
            )
        if request.echo and self._is_seq2seq:
            raise UsageError("echo does not apply to a sequence-to-sequence model.")
        encoded = [(x, ids) for x in prompts for ids in [self.encode(x)] * (request.n or 1)]
        if (count := sum(len(ids) for _, ids in encoded)) > protocol.MAX_PROMPT_TOKENS:
            raise UsageError(
                f"The prompts have {count} tokens, but the limit is {protocol.MAX_PROMPT_TOKENS}."
            )
        generator = self._model.create_generator(
            _DEFAULT_MAX_TOKENS if request.max_tokens is None else request.max_tokens,
            request.temperature,
            request.top_k,
            None if request.top_p == 1 else request.top_p,
            seed=None if request.seed is None else request.seed % 2**31,
            min_tokens=request.min_tokens or 0,
            stop_strings=request.stop or (),
            no_repeat_ngram_size=request.no_repeat_ngram_size or 0,
        )
        return [
            self._create_choice(request, generator, index, *x) for index, x in enumerate(encoded)
        ]

    def _create_choice(
        self,
        request: protocol.CompletionRequest,
        generator: Generator,
        index: int,
        prompt: Any,
        ids: list[int],
    ) -> Choice:
        # An evaluation harness puts an end token before a text that has no context.
        has_start_token = not isinstance(prompt, str) and ids[:1] == [END_ID]
        ids = ids[has_start_token:]
        (generation,) = generator.start(
            [self._model.encoder.convert_prompt(f"Prompt {index}", ids)]
        )
        echo_tokens = self._split_prompt(prompt, ids) if request.echo else []
        is_separated = self._is_seq2seq or (isinstance(prompt, str) and prompt[-1:].isspace())
        return Choice(
            index,
            request,
            generator,
            generation,
            ids,
            [[*ids, END_ID]] if self._is_seq2seq else [],
            self.make_detokenizer([] if is_separated else ids),
            prompt if request.echo and isinstance(prompt, str) else "".join(echo_tokens),
            echo_tokens,
            has_start_token and bool(request.echo),
        )
