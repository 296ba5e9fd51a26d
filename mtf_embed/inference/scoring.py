"""One pass over examples of ids: shared prefixes once, and long texts in sliding windows."""

from collections.abc import Iterator, Sequence

import numpy as np

from mtf_embed.data.converters import get_converter
from mtf_embed.data.rows import FeatureArrays, Ids, WindowRows, get_default_stride, get_window_start
from mtf_embed.inference import prefix_trees
from mtf_embed.inference.batch_runner import BatchRunner
from mtf_embed.runtime.engine import Engine
from mtf_embed.steps.signatures import ScoreStep


class Scorer:
    """Computes one `output` of `ScoreStep`."""

    def __init__(self, engine: Engine, output: str = "log_probs") -> None:
        self._config, self._converter = engine.config, get_converter(engine.config)
        self._output, self._runner = output, BatchRunner(engine, ScoreStep(output=output))
        self._tree_runner = BatchRunner(engine, ScoreStep(output=output, is_tree=True))
        self._uses_trees = (
            prefix_trees.supports_trees(engine.config, engine.layout)
            and engine.layers_accept_any_shape
            and self._tree_runner.can_run(prefix_trees.MAX_TREE_TOKENS)
        )

    def run(self, examples: Sequence[Sequence[Ids]], stride: int | None = None) -> list[np.ndarray]:
        """For each example's fields, the output at each positive id of the last one."""
        stride = self._converter.resolve_stride(stride, get_default_stride(self._config))
        width = [] if self._output == "log_probs" else [self._config.d_model]
        results = [np.zeros([0, *width], np.float32)] * len(examples)
        rows = {}
        for index, fields in enumerate(examples):
            if not len(fields[-1]) or fields[-1][-1] < 0:
                continue
            if stride and len(fields[-1]) > self._config.sequence_length:
                results[index] = np.concatenate(
                    [*self._run_windows(np.asarray(fields[-1], np.int32), stride)]
                )
            else:
                rows[index] = self._converter.convert_example(fields)
        for (index, row), values in zip(
            rows.items(), self._run_rows([*rows.values()]), strict=True
        ):
            results[index] = _select_scored(row, values)
        return results

    def _run_rows(self, rows: list[FeatureArrays]) -> list[np.ndarray]:
        trees = prefix_trees.build_trees(rows) if self._uses_trees else []
        results: dict[int, np.ndarray] = {}
        for tree, outputs in zip(
            trees, self._tree_runner.run_rows([x.row for x in trees]), strict=True
        ):
            results |= {index: outputs[self._output][path] for index, path in tree.paths.items()}
        others = [index for index in range(len(rows)) if index not in results]
        results.update(zip(others, self._run_separately([rows[x] for x in others]), strict=True))
        return [results[index] for index in range(len(rows))]

    def _run_windows(self, ids: np.ndarray, stride: int) -> Iterator[np.ndarray]:
        length, size = self._config.sequence_length, self._config.batch_size
        windows = WindowRows(ids, self._converter.start_id, length, stride)
        # The windows before the first scored id would compute nothing.
        indices = range(
            get_window_start(int(np.argmax(ids > 0)), length, stride) // stride, len(windows)
        )
        if len(indices) < size:
            rows = [windows[index] for index in indices]
            yield from map(_select_scored, rows, self._run_separately(rows))
            return
        batches = (
            [windows[x] for x in indices[start : start + size]]
            for start in range(0, len(indices), size)
        )
        values = (x for outputs in self._runner.run_batches(batches) for x in outputs[self._output])
        yield from map(_select_scored, map(windows.__getitem__, indices), values)

    def _run_separately(self, rows: list[FeatureArrays]) -> list[np.ndarray]:
        return [outputs[self._output] for outputs in self._runner.run_rows(rows)]


def _select_scored(row: FeatureArrays, values: np.ndarray) -> np.ndarray:
    return values[: len(row["targets"])][row["targets"] > 0]
