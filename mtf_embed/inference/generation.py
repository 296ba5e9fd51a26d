"""Extends prompts in rounds, each one call of the decoding step, within a sliding window."""

import collections
import dataclasses
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mtf_embed.config.schema import MAX_SEQUENCE_LENGTH, Config
from mtf_embed.data.converters import NUMPY_OPS, ArrayOps, get_converter
from mtf_embed.data.rows import FeatureArrays, get_default_stride, get_window_start
from mtf_embed.data.vocabulary import Vocabulary
from mtf_embed.errors import UsageError
from mtf_embed.inference.batch_runner import BatchRunner, Outputs
from mtf_embed.inference.generation_options import GenerationOptions, list_blocked_ids
from mtf_embed.kernels import MASK_VALUE
from mtf_embed.runtime.engine import Engine
from mtf_embed.special_tokens import END_ID, PAD_ID
from mtf_embed.steps.signatures import DecodeStep

# A step's output buffer is rewritten for each token, so a round has at most this many.
MAX_ROUND_TOKENS = 4096


def hash_prompt(ids: Any, ops: ArrayOps = NUMPY_OPS) -> Any:
    """An int32 for each row of `ids`, which padding does not change."""
    is_valid = ops.sign(ids)
    mixed = (ids * 0x2545F491 + ops.cumsum(is_valid)) * 0x1B873593
    return ops.cumsum(mixed * (mixed // 2**16 + 1) * is_valid)[..., -1]


def get_receptive_field(config: Config) -> int | None:
    """How many earlier tokens can affect an output, if all attention is local. Else None."""
    total = 0
    for name, layer in config.list_layers("decoder"):
        if name == "local_att" and layer.local_attention_window_size <= config.sequence_length:
            total += layer.local_attention_window_size - 1
        elif name not in ("drd", "gated_gelu", "moe"):
            return None
    return total if config.positions in ("rotary", "relative") else None


class Hypothesis(NamedTuple):
    ids: list[int]
    log_prob: float


@dataclasses.dataclass(eq=False)
class Generation:
    """One prompt, and what has been generated for it."""

    features: FeatureArrays  # Those that no round changes.
    tokens: list[int]  # All that the decoder reads, from its start token.
    max_tokens: int
    is_cut_at_limit: bool  # Whether `max_tokens` comes from `sequence_length`.
    new_ids: list[int] = dataclasses.field(default_factory=list)
    hypotheses: list[Hypothesis] = dataclasses.field(default_factory=list)
    is_stopped: bool = False  # By the end token or a stop string.

    @property
    def is_done(self) -> bool:
        return self.is_stopped or len(self.new_ids) >= self.max_tokens


class Generator:
    """Generates with one set of options. Repeats of a prompt get different samples."""

    def __init__(self, engine: Engine, vocabulary: Vocabulary, options: GenerationOptions) -> None:
        self._engine, self._config, self.options = engine, engine.config, options
        self._converter = get_converter(engine.config)
        self._strategy, self._inputs = options.choose_strategy(engine.config)
        self._inputs["blocked_ids"] = list_blocked_ids(vocabulary, options.allow_unknown)
        self._seed = options.seed
        if self._seed is None and "seed" in engine.model.settings.given_names:
            self._seed = self._config.seed
        self._repeats: collections.Counter[int] = collections.Counter()
        self._receptive_field = None
        if self._converter.supports_windows and BatchRunner(engine, DecodeStep()).can_run(
            MAX_SEQUENCE_LENGTH + 1
        ):
            self._receptive_field = get_receptive_field(engine.config)

    def start(
        self, prompts: Sequence[FeatureArrays], prefixes: Sequence[list[int]] | None = None
    ) -> list[Generation]:
        """`prompts` are from `convert_prompt`. The outputs continue after their `prefixes`."""
        seed, repeats = self._seed, self._repeats
        if seed is None:
            seed = self._engine.hosts.all_gather(secrets.randbits(31))[0]
        if self._seed is None or self._strategy.sampler in ("greedy", "beam"):
            repeats = collections.Counter()  # Counts from earlier calls would change nothing.
        generations = []
        for row, prefix in zip(prompts, prefixes or [[]] * len(prompts), strict=True):
            source = row.get("encoder_inputs", np.abs(row["targets"]))
            repeats[key := int(hash_prompt(source))] += 1
            scalars = {"seeds": seed, "prompt_keys": key, "repeats": repeats[key]}
            features = {x: row[x] for x in row if x.startswith(("encoder_", "labels"))}
            features |= {name: np.array(x, np.int32) for name, x in scalars.items()}
            tokens = [*row["inputs"].tolist(), *prefix]
            generations.append(Generation(features, tokens, *self._get_limit(len(tokens))))
        return generations

    def _get_limit(self, token_count: int) -> tuple[int, bool]:
        length, max_tokens = self._config.sequence_length, self.options.max_tokens
        limit, stride = length + 1 - token_count, get_default_stride(self._config)
        if not self._converter.supports_windows:
            if limit < 1:
                raise UsageError(
                    f"A prompt with its target_prefix has {token_count} tokens, but "
                    f"sequence_length is {length}."
                )
        elif max_tokens is None:
            limit = max(limit if limit > 0 else stride, self.options.min_tokens)
        else:
            limit = MAX_SEQUENCE_LENGTH
        if (
            self.options.is_beam_search
            and self._converter.supports_windows
            and self._receptive_field is None
        ):
            # Hypotheses can't move to another window, and half of this one is for the prompt.
            limit = min(limit, length + 1 - min(token_count, stride))
        return (limit, True) if max_tokens is None or limit < max_tokens else (max_tokens, False)

    def _make_row(self, generation: Generation, round_tokens: int) -> FeatureArrays:
        tokens, count, length = (
            generation.tokens,
            len(generation.new_ids),
            self._config.sequence_length,
        )
        last, limit = len(tokens) - 1, generation.max_tokens - count
        if not self.options.is_beam_search:
            limit = min(limit, round_tokens)
        if self._receptive_field is not None:
            start = max(last - self._receptive_field, 0)
        elif self.options.is_beam_search:
            start = max(last + limit - length, 0)
        else:
            start = get_window_start(last, length, get_default_stride(self._config))
            limit = min(limit, start + length - last)
        values = {
            "inputs": tokens[start:],
            "last_index": last - start,
            "limits": limit,
            "first_steps": count,
        }
        if self._strategy.is_constrained:
            # A stop string is within a window's reach, but an n-gram may be anywhere.
            history = [PAD_ID, *tokens[1:]][0 if self.options.no_repeat_ngram_size else -length :]
            values |= {
                "history": history,
                "history_lengths": len(history),
                "min_tokens": self.options.min_tokens - count,
            }
        return generation.features | {name: np.array(x, np.int32) for name, x in values.items()}

    def run_round(
        self, generations: Sequence[Generation], round_tokens: int = MAX_ROUND_TOKENS
    ) -> None:
        """Adds up to `round_tokens` tokens to each of the `generations` that is not done."""
        active = [x for x in generations if not x.is_done]
        if self._config.encoder_layers and any(len(x.tokens) > 1 for x in active):
            self._strategy = dataclasses.replace(self._strategy, is_constrained=True)
        rows = [self._make_row(x, round_tokens) for x in active]
        runner = BatchRunner(self._engine, DecodeStep(strategy=self._strategy))
        for generation, row, outputs in zip(
            active, rows, runner.run_rows(rows, **self._inputs), strict=True
        ):
            self._record(generation, outputs, int(row["limits"]))

    def _record(self, generation: Generation, outputs: Outputs, limit: int) -> None:
        candidates = [ids[ids != PAD_ID].tolist() for ids in outputs["ids"]]
        generation.new_ids += candidates[0]
        generation.tokens += candidates[0]
        generation.is_stopped = len(candidates[0]) < limit or generation.tokens[-1] == END_ID
        find_stops = self._engine.model.find_stops
        if self.options.stop_strings and find_stops and not generation.is_stopped:
            ids = np.array([generation.tokens])
            (generation.is_stopped,) = find_stops(
                ids, ids.size, self._inputs["stop_bytes"]
            ).tolist()
        if self.options.is_beam_search:
            hypotheses = map(Hypothesis, candidates, outputs["log_probs"].tolist())
            generation.hypotheses = [x for x in hypotheses if x.log_prob > MASK_VALUE / 2]

    def run(self, generations: Sequence[Generation]) -> None:
        while not all(x.is_done for x in generations):
            self.run_round(generations)
