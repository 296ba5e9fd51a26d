"""The exact top-k next tokens, with a KV cache that lasts from one call to the next."""

import bisect
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mtf_embed.data.rows import FeatureArrays, get_default_stride, get_window_start
from mtf_embed.data.vocabulary import TextVocabulary
from mtf_embed.inference.batch_runner import BatchRunner
from mtf_embed.inference.batch_shapes import TOP_K_ROW_COUNTS
from mtf_embed.inference.generation_options import get_top_k_capacity
from mtf_embed.kernels import MASK_VALUE
from mtf_embed.runtime.engine import Engine
from mtf_embed.special_tokens import FIRST_ORDINARY_ID, PAD_ID
from mtf_embed.steps.signatures import ReadStep, TopKStep

# For more new tokens, one pass over the whole context is faster than a step for each.
MAX_EXTENSION = 16
MIN_TOP_K_CAPACITY = 16


class _Cache(NamedTuple):
    step: ReadStep
    source: list[int]
    tokens: list[int]
    outputs: Mapping[str, Any]


class ContextReader:
    """Computes one context's last hidden state. It reads only what the previous one lacked."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._runner = engine, BatchRunner(engine, ReadStep())
        self._cache: dict[None, _Cache] = {}

    def read(self, prompt: FeatureArrays) -> np.ndarray:
        """`prompt` is from `convert_prompt`."""
        config, source = self._engine.config, np.asarray(prompt.get("encoder_inputs", ())).tolist()
        start = get_window_start(
            len(prompt["inputs"]) - 1, config.sequence_length, get_default_stride(config)
        )
        row = {x: prompt[x] for x in prompt if x.startswith("encoder_")} | {
            "inputs": prompt["inputs"][start:]
        }
        tokens = row["inputs"].tolist()
        step = ReadStep(self._runner.choose_shape(max(len(tokens), len(source))))
        replica_count = self._engine.layout.get_shard_count("batch")
        # A step updates the cache in place, so a thread takes it for itself.
        cache, first_index, outputs = self._cache.pop(None, None), len(tokens) - 1, {}
        if (
            cache
            and (cache.step, cache.source, cache.tokens)
            == (step, source, tokens[: len(cache.tokens)])
            and len(tokens) - len(cache.tokens) <= MAX_EXTENSION
        ):
            first_index, outputs = len(cache.tokens), {**cache.outputs}
        for index in range(first_index, len(tokens)):
            # Every replica has the row, since their caches must grow alike.
            inputs = self._runner.stack(
                [row | {"last_index": np.array(index, np.int32)}] * replica_count, step.shape
            )
            specs = {name: (x.dtype.name, x.shape) for name, x in outputs.items()}
            outputs = {**self._engine.get_compiled(step.with_state(specs))(inputs | outputs)}
        self._cache[None] = _Cache(step, source, tokens, outputs)
        return np.asarray(outputs["hidden_states"])[0]


class TopTokenFinder:
    def __init__(self, engine: Engine, vocabulary: TextVocabulary) -> None:
        self._engine, self._vocabulary = engine, vocabulary
        self._mask = np.zeros(engine.config.token_count, np.float32)
        self._mask[PAD_ID] = MASK_VALUE

    @functools.cached_property
    def _sorted_texts(self) -> tuple[list[str], np.ndarray]:
        """The ordinary tokens' texts in order, and their ids."""
        vocabulary = self._vocabulary
        ids = set(range(FIRST_ORDINARY_ID, len(vocabulary))).difference(vocabulary.list_byte_ids())
        pairs = sorted((vocabulary.get_token_text(id_).lstrip(), id_) for id_ in ids)
        return [text for text, _ in pairs], np.array([id_ for _, id_ in pairs], np.int64)

    def _make_mask(self, prefix: str) -> np.ndarray:
        if not prefix:
            return self._mask
        texts, ids = self._sorted_texts
        start, stop = (
            search(texts, prefix, key=lambda text: text[: len(prefix)])
            for search in (bisect.bisect_left, bisect.bisect_right)
        )
        mask = np.full_like(self._mask, MASK_VALUE)
        mask[ids[start:stop]] = 0
        return mask

    def find(
        self, hidden_states: np.ndarray, top_k: int, prefix: str = ""
    ) -> Iterator[list[tuple[int, float]]]:
        """For each of `hidden_states`, the ids and log-probabilities of its top k, best first."""
        engine, inputs = self._engine, {"mask": self._make_mask(prefix), "top_k": top_k}
        for start in range(0, len(hidden_states), TOP_K_ROW_COUNTS[-1]):
            block, row_count = hidden_states[start : start + TOP_K_ROW_COUNTS[-1]], None
            count = len(block)
            if not engine.supports_dynamic_shapes:
                row_count = TOP_K_ROW_COUNTS[bisect.bisect_left(TOP_K_ROW_COUNTS, count)]
                block = np.resize(block, [row_count, block.shape[1]])
            outputs = engine.get_compiled(
                TopKStep(row_count, get_top_k_capacity(top_k, MIN_TOP_K_CAPACITY))
            )(inputs | {"hidden_states": block})
            ids, log_probs = (
                np.asarray(outputs[x])[:count, :top_k].tolist() for x in ("ids", "log_probs")
            )
            for row in map(zip, ids, log_probs):
                yield [(id_, log_prob) for id_, log_prob in row if log_prob > MASK_VALUE / 2]
