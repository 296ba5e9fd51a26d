"""What a training run shows of itself: a progress bar, log lines and TensorBoard summaries."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator, Mapping

import tqdm

from mtf_embed.config.schema import Config
from mtf_embed.training.summaries import SummaryWriter

_log = logging.getLogger(__name__)


class MetricsLogger:
    """Without a `summary_directory`, as on all hosts but the first, it shows no progress."""

    def __init__(self, step: int, config: Config, summary_directory: str | None) -> None:
        self.loss: float | None = None
        self.dropped_tokens = 0
        # While stepping, without the first step, which compiles the kernels.
        self.tokens_per_second: float | None = None
        self._tokens, self._start_time = 0.0, 0.0
        self._writer = SummaryWriter(summary_directory) if summary_directory else None
        self._bar = tqdm.tqdm(
            initial=step,
            total=None if config.early_stopping_validations else max(step, config.steps),
            unit="step",
            mininterval=0.2 if sys.stderr.isatty() else 15,
            dynamic_ncols=True,
            disable=step >= config.steps or not self._writer,
        )

    @contextlib.contextmanager
    def exclude_time(self) -> Iterator[None]:
        """The block does not count toward `tokens_per_second`."""
        started = time.perf_counter()
        yield
        self._start_time += time.perf_counter() - started

    def record_step(self, step: int, metrics: Mapping[str, float]) -> None:
        if self.loss is None:
            self._start_time = time.perf_counter()
        else:
            self._tokens += metrics["tokens"]
            self.tokens_per_second = self._tokens / (time.perf_counter() - self._start_time)
        self.loss, speed = metrics["loss"], self.tokens_per_second
        self.dropped_tokens += round(metrics["dropped_tokens"])
        if self._writer:
            self._writer.add_scalars(step, "train", {**metrics, "tokens_per_second": speed or 0.0})
        text = f"loss {self.loss:.3f}" + (f", {speed:,.0f} tokens/s" if speed else "")
        if self.dropped_tokens:
            text += f", {self.dropped_tokens:,} tail tokens dropped"
        self._bar.set_postfix_str(text, refresh=False)
        self._bar.update()

    def record_validation(self, step: int, evaluation: Mapping[str, float]) -> None:
        if self._writer:
            self._writer.add_scalars(step, "validation", evaluation)
            self._writer.flush()
        name = "bits_per_dimension" if "bits_per_dimension" in evaluation else "perplexity"
        _log.info("Step %d: validation %s %.3f.", step, name.replace("_", " "), evaluation[name])

    def close(self) -> None:
        self._bar.close()
        if self._writer:
            self._writer.flush()
        if self.dropped_tokens:
            _log.warning("length_projection_factor dropped %d tail tokens.", self.dropped_tokens)
