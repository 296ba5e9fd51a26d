"""Runs the choices of concurrent requests in shared batches, on one thread."""

import collections
import contextlib
import dataclasses
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from mtf_embed.errors import RetryableError
from mtf_embed.inference.text_model import TextModel
from mtf_embed.serving.choices import Choice
from mtf_embed.serving.protocol import MAX_PENDING_CHOICES
from mtf_embed.special_tokens import UNKNOWN_ID

# Receives a choice's entries of the response, or an exception.
Callback = Callable[[Any], None]

# Each round reads its prompts again. Between rounds, choices join, stream and are cancelled.
ROUND_TOKENS, FIRST_STREAMED_ROUND_TOKENS = 64, 4
# A new batch waits this long for each further request, and this long in all.
_ARRIVAL_SECONDS, _MAX_WAIT_SECONDS = 0.005, 0.05
_log = logging.getLogger(__name__)


class Batcher:
    def __init__(self, model: TextModel) -> None:
        self._model = model
        self._arrivals: queue.SimpleQueue[dict[Choice, Callback] | None] = queue.SimpleQueue()
        self._active: dict[Choice, Callback] = {}
        self._finished_count = 0  # In the last round.
        self._capacity = threading.Semaphore(MAX_PENDING_CHOICES)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def submit(self, choices: Sequence[Choice], callback: Callback) -> None:
        acquired_count = sum(self._capacity.acquire(blocking=False) for _ in choices)
        if acquired_count < len(choices):
            for _ in range(acquired_count):
                self._capacity.release()
            raise RetryableError(
                f"The server has its limit of {MAX_PENDING_CHOICES} pending choices."
            )
        self._arrivals.put(dict.fromkeys(choices, callback))

    def close(self) -> None:
        self._arrivals.put(None)
        self._thread.join()

    def _admit_arrivals(self) -> bool:
        """Returns False once the batcher is closed."""
        expected_count, self._finished_count = self._finished_count, 0
        deadline = time.monotonic() + _MAX_WAIT_SECONDS if self._active else None
        with contextlib.suppress(queue.Empty):
            while True:
                # Clients that have just got their responses often send the next requests.
                timeout = deadline and max(deadline - time.monotonic(), 0)
                if timeout and expected_count <= 0:
                    timeout = min(timeout, _ARRIVAL_SECONDS)
                if (arrival := self._arrivals.get(timeout=timeout)) is None:
                    return False
                self._active |= arrival
                expected_count -= len(arrival)
                deadline = deadline or time.monotonic() + _MAX_WAIT_SECONDS
        return True

    def _run(self) -> None:
        while self._admit_arrivals():
            groups = collections.defaultdict(list)
            for choice in list(self._active):
                if choice.is_cancelled:
                    self._remove(choice)
                else:  # A row has its own limit and seed.
                    options = choice.generator.options
                    groups[dataclasses.replace(options, max_tokens=None, seed=None)].append(choice)
            for group in groups.values():
                # Two batches can overlap. With no more, one request does not hold up the others.
                self._run_isolated(group[: 2 * self._model.config.batch_size])

    def _remove(self, choice: Choice) -> Callback:
        self._capacity.release()
        self._finished_count += 1
        return self._active.pop(choice)

    def _run_isolated(self, choices: list[Choice]) -> None:
        """If a batch fails, each choice runs alone, so that only the faulty one gets the error."""
        try:
            entries = self._run_round(choices)
        except Exception as error:
            if len(choices) == 1:
                _log.exception("A request failed.")
                self._remove(choices[0])(error)
            for choice in choices if len(choices) > 1 else ():
                self._run_isolated([choice])
            return
        for choice in choices:
            callback = (
                self._remove(choice) if choice.generation.is_done else self._active.pop(choice)
            )
            if not choice.generation.is_done:
                self._active[choice] = callback  # At the end of the queue.
            if choice in entries:
                callback(entries[choice])

    def _run_round(self, choices: list[Choice]) -> dict[Choice, dict[str, Any]]:
        # A stream's rounds double in length, so that its first tokens come early.
        limits = [
            max(x.reported_count, FIRST_STREAMED_ROUND_TOKENS) for x in choices if x.request.stream
        ]
        choices[0].generator.run_round(
            [x.generation for x in choices], min([ROUND_TOKENS, *limits])
        )
        reporting = [x for x in choices if x.generation.is_done or x.request.stream]
        scored = self._compute_log_probs([x for x in reporting if x.request.logprobs is not None])
        return {choice: choice.report(*scored.get(choice, (None, None))) for choice in reporting}

    def _compute_log_probs(self, choices: list[Choice]) -> dict[Choice, tuple[Any, Any]]:
        """Those of the unreported tokens, and of the likeliest tokens at their positions."""
        model, results = self._model, {}
        ranked = [choice for choice in choices if choice.request.logprobs]
        states = dict(
            zip(ranked, model.hidden_scorer.run([x.make_fields() for x in ranked]), strict=True)
        )
        for choice, array in zip(
            choices, model.scorer.run([x.make_fields() for x in choices]), strict=True
        ):
            values, top_k = array.tolist(), choice.request.logprobs
            top_tokens = (
                model.top_token_finder.find(states[choice], top_k) if top_k else [[]] * len(values)
            )
            tops = []
            for id_, value, top in zip(
                choice.get_unreported_ids(), values, top_tokens, strict=True
            ):
                # The token itself has exactly its value here too, which is how clients detect a
                # greedy one. Of tokens with the same text, the likeliest counts.
                ranking = sorted(
                    (
                        dict(top) | {id_ if id_ < len(model.vocabulary) else UNKNOWN_ID: value}
                    ).items(),
                    key=lambda pair: pair[1],
                )
                tops.append({model.vocabulary.get_token_text(x): y for x, y in ranking})
            results[choice] = values, tops
        return results
