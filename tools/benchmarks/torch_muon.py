"""Our default recipe in PyTorch: Muon on the layers' matrices, Adam on the rest, and averaging.

`torch.optim.Muon` iterates in bfloat16, one matrix at a time, which is far slower on most CPUs.
"""

import collections

import numpy as np
import torch

from mtf_embed.config import optimizer_constants as constants
from tools.benchmarks.shapes import Settings
from tools.benchmarks.torch_model import TorchModel, is_table


def _orthogonalize(x: torch.Tensor) -> torch.Tensor:
    if x.shape[1] > x.shape[2]:
        return _orthogonalize(x.mT).mT * (x.shape[1] / x.shape[2]) ** 0.5
    x = x / x.norm(dim=(1, 2), keepdim=True)
    for index, (a, b, c) in enumerate(constants.NEWTON_SCHULZ_COEFFICIENTS):
        gram = x @ x.mT
        if index == 0:
            norm = gram.norm(dim=(1, 2), keepdim=True)
            x, gram = x / norm.sqrt(), gram / norm
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class MuonModel(TorchModel):
    """For stacks of `att` and `drd`. `averages` has the weights to evaluate."""

    def __init__(self, settings: Settings, weights: dict[str, np.ndarray], compiled: bool) -> None:
        super().__init__(settings, weights, compiled=compiled)
        self.averages = {name: x.detach().clone() for name, x in self.weights.items()}
        self._matrices = {k: x for k, x in self.weights.items() if "/layer_" in k and x.ndim > 1}
        self._momenta = {name: torch.zeros_like(x) for name, x in self._matrices.items()}
        self._step, groups = 0, collections.defaultdict(list)
        for name in self.weights.keys() - self._matrices.keys():
            factor = constants.MUON_TABLE_FACTOR if is_table(name) else constants.MUON_OTHER_FACTOR
            groups[factor, self.weights[name].ndim > 1].append(self.weights[name])
        decay = constants.DEFAULT_WEIGHT_DECAYS["muon"]
        self._adamw = torch.optim.AdamW(
            [
                {"params": x, "factor": factor, "weight_decay": is_matrix * decay / factor}
                for (factor, is_matrix), x in groups.items()
            ],
            betas=constants.ADAM_BETAS["muon"],
            fused=True,
        )

    def update_weights(self, loss: torch.Tensor, rate: float) -> torch.Tensor:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.weights.values(), 1.0)
        for group in self._adamw.param_groups:
            group["lr"] = rate * group["factor"]
        self._adamw.step()
        self._step += 1
        fraction = constants.AVERAGING_POWER / (self._step + constants.AVERAGING_POWER - 1)
        with torch.no_grad():
            self._update_matrices(rate)
            for name, weight in self.weights.items():
                self.averages[name].lerp_(weight, fraction)
                weight.grad = None
        return loss.detach()

    def _update_matrices(self, rate: float) -> None:
        by_shape, beta = collections.defaultdict(list), constants.MUON_MOMENTUM
        for name, weight in self._matrices.items():
            momentum = self._momenta[name].mul_(beta).add_(weight.grad)
            direction, count = weight.grad.add(momentum, alpha=beta), 1 + 2 * name.endswith("qkv")
            for pair in zip(*(x.flatten(1).chunk(count) for x in (weight, direction)), strict=True):
                by_shape[pair[0].shape].append(pair)
        decay = 1 - rate * constants.DEFAULT_WEIGHT_DECAYS["muon"]
        for pairs in by_shape.values():
            weights, directions = zip(*pairs, strict=True)
            for weight, update in zip(
                weights, _orthogonalize(torch.stack(directions)), strict=True
            ):
                weight.mul_(decay).sub_(update, alpha=rate)
