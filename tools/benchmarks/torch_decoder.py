"""The benchmarks' model as a PyTorch decoder with a cache, on our weights."""

import itertools

import numpy as np
import torch

from tools.benchmarks.shapes import Settings, get_token_counts
from tools.benchmarks.torch_model import KVCache, TorchModel


def make_adaptive_softmax(settings: Settings, weights: dict[str, np.ndarray]) -> torch.nn.Module:
    """It takes unscaled hidden states: the scale is folded into the first matmuls."""
    width, (*cutoffs, size) = settings["d_model"], itertools.accumulate(get_token_counts(settings))
    softmax = torch.nn.AdaptiveLogSoftmaxWithLoss(width, size, cutoffs, div_value=4.0)
    state = {"head.weight": weights["embedding_0"] * width**-0.5}
    for index in range(len(cutoffs)):
        state[f"tail.{index}.0.weight"] = weights[f"embedding_{index + 1}2"] * width**-0.5
        state[f"tail.{index}.1.weight"] = weights[f"embedding_{index + 1}1"]
    softmax.load_state_dict({name: torch.from_numpy(value) for name, value in state.items()})
    return softmax.to(getattr(torch, settings["activation_dtype"]))


class _SlicedCache:
    """Attends to the filled part of `storage`, [blocks, 2, rows, heads, length, d_kv]."""

    def __init__(self, storage: torch.Tensor, start: int, stop: int) -> None:
        self._storage, self._start, self._stop = storage, start, stop
        self.position = torch.arange(start, stop)
        is_extension = start and stop - start > 1
        self._mask = self.position[:, None] >= torch.arange(stop) if is_extension else None

    def update(self, block: int, keys: torch.Tensor, values: torch.Tensor) -> tuple:
        cached_keys, cached_values = self._storage[block, :, :, :, : self._stop]
        cached_keys[:, :, self._start :], cached_values[:, :, self._start :] = keys, values
        return cached_keys, cached_values, self._mask


class TorchDecoder(TorchModel):
    """Blocks of `att` and `drd`, with weights in the activation type and one input table."""

    def __init__(self, settings: Settings, weights: dict[str, np.ndarray]) -> None:
        super().__init__(settings, {k: v for k, v in weights.items() if k.startswith("decoder")})
        self.weights = {name: x.detach().to(self._dtype) for name, x in self.weights.items()}
        self.softmax = make_adaptive_softmax(settings, weights)
        head, *tails = get_token_counts(settings)
        rows = [
            weights[f"embedding_{i}1"] @ weights[f"embedding_{i}2"] for i, _ in enumerate(tails, 1)
        ]
        self.table = torch.as_tensor(np.concatenate([weights["embedding_0"][:head], *rows])).to(
            self._dtype
        )

    def allocate_cache(self, rows: int, length: int) -> torch.Tensor:
        heads, d_kv = self._settings["num_heads"], self._settings["d_kv"]
        return torch.zeros(
            len(self._layers["decoder"]) // 2, 2, rows, heads, length, d_kv, dtype=self._dtype
        )

    def read_all(self, ids: torch.Tensor, start: int, cache: torch.Tensor) -> torch.Tensor:
        """The outputs for `ids`, which follow the first `start` positions of `cache`."""
        return self.read_with_cache(ids, _SlicedCache(cache, start, start + ids.shape[1]))

    def read_with_cache(self, ids: torch.Tensor, cache: KVCache) -> torch.Tensor:
        return self._run_stack(self.weights, "decoder", self.table[ids], None, cache)

    def read(self, ids: torch.Tensor, start: int, cache: torch.Tensor) -> torch.Tensor:
        return self.read_all(ids, start, cache)[:, -1]

    def sample(self, ids: torch.Tensor, steps: int, temperature: float) -> torch.Tensor:
        """At temperature 1, or greedily at 0."""
        cache, position, outputs = self.allocate_cache(len(ids), ids.shape[1] + steps), 0, []
        for _ in range(steps):
            hidden = self.read(ids, position, cache)
            position += ids.shape[1]
            if temperature:
                ids = torch.multinomial(self.softmax.log_prob(hidden).float().exp_(), 1)
            else:
                ids = self.softmax.predict(hidden)[:, None]
            outputs.append(ids)
        return torch.cat(outputs, 1)

    def beam_search(self, ids: torch.Tensor, steps: int, beams: int) -> torch.Tensor:
        """For a model that never ends a line."""
        rows, start = ids.shape
        cache = self.allocate_cache(rows, start + steps)
        hidden, scores, tokens = self.read(ids, 0, cache), torch.zeros(rows, 1), ids[:, :0]
        for position in range(start, start + steps):
            log_probs = self.softmax.log_prob(hidden).float().add_(scores.view(-1, 1))
            first_rows = torch.arange(rows)[:, None] * scores.shape[1]
            scores, chosen = log_probs.view(rows, -1).topk(beams)
            parents = (first_rows + chosen // len(self.table)).flatten()
            tokens = torch.cat([tokens[parents], (chosen % len(self.table)).view(-1, 1)], 1)
            if position == start:
                cache = cache[:, :, parents]
            else:
                cache[..., start:position, :] = cache[..., start:position, :][:, :, parents]
            if tokens.shape[1] < steps:
                hidden = self.read(tokens[:, -1:], position, cache)
        return tokens[::beams]
