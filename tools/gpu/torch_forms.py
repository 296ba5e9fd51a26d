"""The benchmarks' jobs in each of PyTorch's fast forms. On a CPU, nothing is compiled."""

import contextlib
import functools
import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tools.benchmarks.shapes import Settings, get_token_counts
from tools.benchmarks.timing import Workload
from tools.benchmarks.torch_decoder import TorchDecoder
from tools.benchmarks.torch_model import (
    TorchModel,
    Weights,
    to_tensors,
)

HAS_GPU = torch.cuda.is_available()
Forms = dict[str, Callable[[], Workload]]

_compile = functools.partial(torch.compile, dynamic=False, disable=not HAS_GPU)


@_compile
def _compute_padded_loss(
    hidden: torch.Tensor, table: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    logits = hidden @ functional.pad(table, (0, 0, 0, -len(table) % 128)).T
    is_padding = torch.arange(logits.shape[1], device=logits.device) >= len(table)
    return functional.cross_entropy(
        logits.float().masked_fill(is_padding, -torch.inf), labels, reduction="sum"
    )


def _compute_cut_loss(
    hidden: torch.Tensor, table: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(hidden, table, labels, reduction="sum")


# The loss of the head and of the tails.
_LOSSES = {
    "AdaptiveLogSoftmaxWithLoss": None,
    "padded tables": (_compute_padded_loss, _compute_padded_loss),
    "Cut Cross-Entropy": (_compute_cut_loss, _compute_cut_loss),
    "padded head, cut tails": (_compute_padded_loss, _compute_cut_loss),
}


class TrainingPeer(TorchModel):
    """Each tail's tokens are found beforehand, as a data loader would, so that no step waits."""

    def __init__(
        self, settings: Settings, weights: dict[str, np.ndarray], batch: dict[str, np.ndarray]
    ) -> None:
        super().__init__(settings, weights)
        self._batch, self._scale = to_tensors(batch), settings["d_model"] ** -0.5
        targets = self._targets = self._batch["targets"].flatten()
        self._head_labels, self._tails = targets.clamp(max=self._stops[0] - 1), []
        for start, stop in itertools.pairwise(self._stops):
            tokens = torch.nonzero((targets >= start) & (targets < stop))[:, 0]
            self._head_labels += targets >= start
            self._tails.append((tokens, targets[tokens] - start))
        self._encoders = {
            backend: _compile(functools.partial(self._compute_hidden, backend))
            for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)[not HAS_GPU :]
        }

    def _compute_hidden(
        self, backend: SDPBackend, weights: Weights, ids: torch.Tensor
    ) -> torch.Tensor:
        x = functional.embedding(ids.clamp(max=self._stops[0] - 1), weights["embedding_0"])
        x, w = x.to(self._dtype), {name: x.to(self._dtype) for name, x in weights.items()}
        for index, (start, stop) in enumerate(itertools.pairwise(self._stops), start=1):
            rows = functional.embedding(
                (ids - start) % (stop - start), weights[f"embedding_{index}1"]
            )
            x = torch.where(
                (ids >= start)[..., None], rows.to(self._dtype) @ w[f"embedding_{index}2"], x
            )
        with sdpa_kernel(backend):
            return self._run_stack(w, "decoder", x, None)

    def _compute_loss(self, form: str, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden.flatten(0, 1) * self._scale
        w = {k: v.to(self._dtype) for k, v in self.weights.items() if k.startswith("embedding")}
        if (losses := _LOSSES[form]) is None:
            return -self.apply_softmax(w, hidden, self._targets).mean()
        total = losses[0](hidden, w["embedding_0"], self._head_labels)
        for index, (tokens, labels) in enumerate(self._tails, start=1):
            projected = functional.linear(hidden[tokens], w[f"embedding_{index}2"])
            total = total + losses[1](projected, w[f"embedding_{index}1"], labels)
        return total / len(hidden)

    def _differentiate_loss(self, form: str, hidden: torch.Tensor) -> torch.Tensor:
        loss = self._compute_loss(form, hidden)
        tables = [x for name, x in self.weights.items() if name != "hidden"]
        torch.autograd.grad(loss, [hidden, *tables])
        return loss.detach()

    def list_loss_forms(self) -> Forms:
        hidden = self.weights["hidden"].detach().to(self._dtype).requires_grad_()
        return {
            form: lambda form=form: functools.partial(self._differentiate_loss, form, hidden)
            for form in _LOSSES
        }

    def list_step_forms(self, rate: float) -> Forms:
        def run_step(form: str, backend: SDPBackend) -> torch.Tensor:
            hidden = self._encoders[backend](self.weights, self._batch["inputs"])
            return self.update_weights(self._compute_loss(form, hidden), rate)

        return {
            f"{form}, {backend.name.lower()}": lambda x=(form, backend): functools.partial(
                run_step, *x
            )
            for backend, form in itertools.product(self._encoders, _LOSSES)
        }


class SamplingPeer(TorchDecoder):
    """A step of static shapes, as in gpt-fast, so that a CUDA graph can replay it."""

    def __init__(
        self, settings: Settings, weights: dict[str, np.ndarray], prompts: np.ndarray, steps: int
    ) -> None:
        super().__init__(settings, weights)
        self._prompts, self._steps = torch.tensor(prompts).long(), steps
        self._head_size = get_token_counts(settings)[0]
        self._cache = self.allocate_cache(len(prompts), prompts.shape[1] + steps - 1)
        self._layer_caches = [[part.clone() for part in layer] for layer in self._cache]
        self.position, self._ids = torch.zeros(1).long(), self._prompts[:, -1:].clone()
        self._output = torch.zeros(len(prompts), self._cache.shape[-2]).long()

    def update(self, block: int, keys: torch.Tensor, values: torch.Tensor) -> tuple:
        """With `position`, this makes the peer its own `KVCache`."""
        for cached, new in zip(self._layer_caches[block], (keys, values), strict=True):
            cached.index_copy_(2, self.position, new)
        return *self._layer_caches[block], (torch.arange(self._output.shape[1]) <= self.position)[
            None
        ]

    def _sample_next(self) -> None:
        position, size = self.position, self._head_size
        hidden = self.read_with_cache(self._ids, self)[:, -1]
        head = self.softmax.head(hidden).float().log_softmax(-1)
        tails = [tail(hidden).float().log_softmax(-1) for tail in self.softmax.tail]
        parts = [head[:, :size], *(tail + head[:, size + i, None] for i, tail in enumerate(tails))]
        log_probs = torch.cat(parts, 1)
        self._ids.copy_(
            (log_probs - torch.empty_like(log_probs).exponential_().log()).argmax(1, True)
        )
        self._output.index_copy_(1, position, self._ids)
        position += 1

    def _read_prompts(self) -> None:
        self.read(self._prompts[:, :-1], 0, self._cache)
        for parts, layer in zip(self._layer_caches, self._cache, strict=True):
            torch._foreach_copy_(parts, list(layer))
        self.position.fill_(self._prompts.shape[1] - 1)
        self._ids.copy_(self._prompts[:, -1:])

    def _make_sampler(self, sample_next: Callable[[], None]) -> Workload:
        read_prompts, sample_next = _capture_graph(self._read_prompts), _capture_graph(sample_next)

        def sample() -> np.ndarray:
            read_prompts()
            for _ in range(self._steps):
                sample_next()
            return self._output.cpu().numpy()

        return sample

    def list_forms(self) -> Forms:
        return {
            "CUDA graphs": lambda: self._make_sampler(self._sample_next),
            "compiled, CUDA graphs": lambda: self._make_sampler(_compile(self._sample_next)),
        }


def _capture_graph(function: Callable[[], None]) -> Callable[[], None]:
    function = torch.no_grad()(function)
    if not HAS_GPU:
        return function
    for context in contextlib.nullcontext(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.cuda.synchronize()
        with context:
            function()
    return graph.replay
