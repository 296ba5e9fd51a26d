"""Feeds rows of ids to a step, in batches of a shape that the engine takes."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mtf_embed.data.rows import FeatureArrays, stack_rows
from mtf_embed.inference import batch_shapes
from mtf_embed.inference.overlap import has_small_batches, map_overlapped
from mtf_embed.runtime.engine import Engine
from mtf_embed.steps.signatures import DYNAMIC_SHAPE, DecodeStep, ReadStep, ScoreStep, Shape

Batch = tuple[Sequence[FeatureArrays], Shape]
Outputs = dict[str, np.ndarray]


class BatchRunner:
    """Runs `step` at whichever shape a batch needs. Each shape is compiled on its first use."""

    def __init__(self, engine: Engine, step: ScoreStep | DecodeStep | ReadStep) -> None:
        self._engine, self._step, self._config = engine, step, engine.config
        self._is_dynamic = (
            engine.supports_dynamic_shapes
            and engine.layers_accept_any_shape
            and (not isinstance(step, ScoreStep) or engine.layout.get_shard_count("length") == 1)
        )
        beam_size = step.strategy.beam_size if isinstance(step, DecodeStep) else 1
        self._overlaps = engine.overlaps_batches and has_small_batches(engine.config, beam_size)

    def _list_shapes(self, min_length: int = 0) -> list[batch_shapes.Shape]:
        engine = self._engine
        return batch_shapes.list_static_shapes(
            self._config, engine.layout, self._step, engine.layers_accept_any_shape, min_length
        )

    def choose_shape(self, length: int) -> Shape:
        """The smallest for one row of `length`."""
        if self._is_dynamic:
            return DYNAMIC_SHAPE
        return next(shape for shape in self._list_shapes(length) if shape[1] >= length)

    def can_run(self, length: int) -> bool:
        """Whether there is, or can be, a program for rows of `length`."""
        if not self._engine.layers_accept_any_shape:
            return length <= self._config.sequence_length
        return self._engine.has_program(
            dataclasses.replace(self._step, shape=self.choose_shape(length))
        )

    def stack(self, rows: Sequence[FeatureArrays], shape: Shape) -> FeatureArrays:
        row_count = shape[0] or len(rows) + -len(rows) % self._engine.layout.get_shard_count(
            "batch"
        )
        return stack_rows(rows, row_count, shape[1], self._round_length)

    def _round_length(self, length: int) -> int:
        if not self._engine.rounds_lengths:
            return length
        rounded = length + -length % max(2 ** (length.bit_length() - 2), 8)
        limit = self._config.sequence_length
        return min(rounded, limit) if length <= limit else rounded

    def _run_each(self, batches: Iterable[Batch], options: dict[str, Any]) -> Iterator[Outputs]:
        def start(batch: Batch) -> tuple[Mapping[str, Any], int]:
            rows, shape = batch
            run_step = self._engine.get_compiled(dataclasses.replace(self._step, shape=shape))
            return run_step(self.stack(rows, shape) | options), len(rows)

        def wait(outputs: Mapping[str, Any], row_count: int) -> Outputs:
            return {name: np.asarray(x)[:row_count] for name, x in outputs.items()}

        pending: collections.deque[tuple[Mapping[str, Any], int]] = collections.deque()
        with self._engine.hosts.translate_errors():
            for started in (map_overlapped if self._overlaps else map)(start, batches):
                pending.append(started)
                if len(pending) > self._engine.max_pending_steps:
                    yield wait(*pending.popleft())
            yield from (wait(*started) for started in pending)

    def run_batches(
        self, batches: Iterable[Sequence[FeatureArrays]], **options: Any
    ) -> Iterator[Outputs]:
        """The outputs for each batch of up to `batch_size` rows of any length, in order."""
        shape = DYNAMIC_SHAPE if self._is_dynamic else self._list_shapes()[-1]
        return self._run_each(((rows, shape) for rows in batches), options)

    def run_rows(self, rows: Sequence[FeatureArrays], **options: Any) -> list[Outputs]:
        """Each row's outputs. Rows of similar length share a batch, which saves padding."""
        config, step, lengths = self._config, self._step, list(map(self._measure_row, rows))
        order, lengths = np.argsort(lengths, kind="stable"), sorted(lengths)
        slices: Iterable[tuple[slice, Shape]]
        if self._is_dynamic:
            min_rows, max_tokens = config.batch_size, 0
            if isinstance(step, ScoreStep):
                max_tokens = config.batch_size * config.sequence_length
                min_rows = 1 if step.is_tree else min_rows
            slices = (
                (x, DYNAMIC_SHAPE)
                for x in batch_shapes.split_dynamic(lengths, min_rows, max_tokens)
            )
        else:
            slices = batch_shapes.split_static(lengths, self._list_shapes(max(lengths, default=0)))
        batches = (([rows[index] for index in order[x]], shape) for x, shape in slices)
        outputs = [
            dict(zip(batch, values, strict=True))
            for batch in self._run_each(batches, options)
            for values in zip(*batch.values(), strict=True)
        ]
        return [outputs[index] for index in np.argsort(order)]

    def _measure_row(self, row: FeatureArrays) -> int:
        """A static shape must also hold the tokens to come."""
        length = max(x.size for x in row.values())
        if "limits" in row and not self._is_dynamic:
            return max(length, int(row["last_index"] + row["limits"]))
        return length
