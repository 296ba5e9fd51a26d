"""Any of our stacks written the usual way in PyTorch, for training and scoring on our weights."""

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch.nn import functional

from tools.benchmarks.shapes import Settings, get_token_counts

Weights = dict[str, torch.Tensor]


class KVCache(Protocol):
    position: torch.Tensor  # Those of the tokens that are being read.

    def update(self, block: int, keys: torch.Tensor, values: torch.Tensor) -> tuple[Any, ...]:
        """Stores the new keys and values. Returns those to attend to, and a mask or None."""


class TorchModel:
    """`settings` are ours. Weights are stored in float32 and cast once a step."""

    def __init__(
        self,
        settings: Settings,
        weights: dict[str, np.ndarray],
        fused: bool = True,
        compiled: bool = False,
    ) -> None:
        self._settings, self._fused = settings, fused
        self._dtype = getattr(torch, settings["activation_dtype"])
        weights = dict(weights)
        for name in [name for name in weights if name.endswith("/q")]:
            parts = [weights.pop(name[:-1] + part) for part in "qkv"]
            weights[name + "kv"] = np.concatenate(parts).reshape(-1, settings["d_model"])
        self.weights = {k: torch.tensor(v, requires_grad=True) for k, v in weights.items()}
        self._layers = {
            side: [
                (
                    kind,
                    {
                        x.rpartition("/")[2]: x
                        for x in weights
                        if x.startswith(f"{side}/layer_{index:03d}/")
                    },
                )
                for index, kind in enumerate(settings.get(f"{side}_layers", []))
            ]
            for side in ("encoder", "decoder")
        }
        self._stops = list(itertools.accumulate(get_token_counts(settings)))
        self._softmax = torch.nn.AdaptiveLogSoftmaxWithLoss(
            settings["d_model"], self._stops[-1], self._stops[:-1], device="meta"
        )
        self._stack: Callable[..., torch.Tensor] = (
            torch.compile(self._run_stack) if compiled else self._run_stack
        )

    def log_probs(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """Of the targets that are not padding."""
        w = {name: weight.to(self._dtype) for name, weight in self.weights.items()}
        encoded = None
        if "encoder_inputs" in batch:
            encoded = self._stack(w, "encoder", self._embed(w, batch["encoder_inputs"]), None)
        hidden = self._stack(w, "decoder", self._embed(w, batch["inputs"]), encoded)
        is_valid = batch["targets"] > 0
        return self.apply_softmax(
            w, hidden[is_valid] * hidden.shape[-1] ** -0.5, batch["targets"][is_valid]
        )

    def apply_softmax(
        self, w: Weights, hidden: torch.Tensor, targets: torch.Tensor
    ) -> torch.Tensor:
        tables = {"head.weight": w["embedding_0"]}
        for tail in range(len(self._stops) - 1):
            tables[f"tail.{tail}.0.weight"] = w[f"embedding_{tail + 1}2"]
            tables[f"tail.{tail}.1.weight"] = w[f"embedding_{tail + 1}1"]
        return torch.func.functional_call(self._softmax, tables, (hidden, targets)).output.float()

    def run_train_step(self, batch: dict[str, torch.Tensor], rate: float) -> float:
        return self.update_weights(-self.log_probs(batch).mean(), rate).item()

    def update_weights(self, loss: torch.Tensor, rate: float) -> torch.Tensor:
        """One clipped step of fused Adam, with our higher learning rate for the tables."""
        others, tables = self._adam.param_groups
        others["lr"], tables["lr"] = rate, rate * self._settings["d_model"] ** 0.5
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.weights.values(), 1.0)
        self._adam.step()
        self._adam.zero_grad()
        return loss.detach()

    @functools.cached_property
    def _adam(self) -> torch.optim.Adam:
        groups: list[dict[str, list[torch.Tensor]]] = [{"params": []}, {"params": []}]
        for name, weight in self.weights.items():
            groups[is_table(name)]["params"].append(weight)
        return torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)

    def _embed(self, w: Weights, ids: torch.Tensor) -> torch.Tensor:
        x = functional.embedding(ids.clamp(max=self._stops[0] - 1), w["embedding_0"])
        for index, (start, stop) in enumerate(itertools.pairwise(self._stops), start=1):
            is_member = (ids >= start) & (ids < stop)
            rows = functional.embedding(ids[is_member] - start, w[f"embedding_{index}1"])
            x[is_member] = rows @ w[f"embedding_{index}2"]
        return x

    def _run_stack(
        self, w: Weights, side: str, x: torch.Tensor, encoded: Any, cache: KVCache | None = None
    ) -> torch.Tensor:
        position = cache.position if cache else torch.arange(x.shape[1])
        rotary = compute_rotary_cos_sin(position, self._settings["d_kv"], x.dtype)
        for index, (kind, names) in enumerate(self._layers[side]):
            own = {short_name: w[name] for short_name, name in names.items()}
            y = apply_rms_norm(x, own["norm"])
            if kind == "drd":
                hidden = functional.linear(y, own["wi"])
                x = x + functional.linear(hidden.relu_() if cache else hidden.relu(), own["wo"])
            elif kind == "moe":
                x = x + _apply_experts(own, y.flatten(0, 1)).view_as(x)
            else:
                update = cache and functools.partial(cache.update, index // 2)
                x = x + self._attend(
                    own, kind, y, encoded, side == "decoder", position, rotary, update
                )
        return apply_rms_norm(x, w[f"{side}/final_norm"])

    def _attend(
        self,
        w: Weights,
        kind: str,
        x: torch.Tensor,
        encoded: Any,
        is_causal: bool,
        position: torch.Tensor,
        rotary: list[torch.Tensor],
        update_cache: Any,
    ) -> torch.Tensor:
        def project_heads(source: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            shape = -1, self._settings["num_heads"], self._settings["d_kv"]
            return functional.linear(source, weight).unflatten(-1, shape).permute(2, 0, 3, 1, 4)

        mask = None
        if kind == "enc_att":
            third = len(w["qkv"]) // 3
            (q,), (k, v) = (
                project_heads(x, w["qkv"][:third]),
                project_heads(encoded, w["qkv"][third:]),
            )
            is_causal = False
        elif update_cache:
            projected = project_heads(x, w["qkv"])
            q, k = apply_rotary_embedding(projected[:2], *rotary)
            k, v, mask = update_cache(k, projected[2])
            is_causal = q.shape[2] == k.shape[2]
        else:
            q, k, v = project_heads(x, w["qkv"])
            q, k = apply_rotary_embedding(q, *rotary), apply_rotary_embedding(k, *rotary)
        if kind == "local_att":
            distance = position[:, None] - position
            mask = (distance >= 0) & (distance < self._settings["local_attention_window_size"])
        elif kind == "compressed_att":
            factor = self._settings["compression_factor"]
            k, v = (
                functional.pad(y.unflatten(2, (-1, factor)).mean(3), (0, 0, 1, 0)) for y in (k, v)
            )
            mask = position[:, None] >= torch.arange(k.shape[2]) * factor - 1
        if self._fused:
            attended = functional.scaled_dot_product_attention(
                q, k, v, mask, is_causal=is_causal and mask is None
            )
        else:
            logits = (q * q.shape[-1] ** -0.5) @ k.mT
            if is_causal:
                mask = position[:, None] >= position if mask is None else mask
                logits = logits.masked_fill(~mask, -torch.inf)
            attended = logits.softmax(-1) @ v
        return functional.linear(attended.transpose(1, 2).flatten(2), w["o"].flatten(1))


def is_table(name: str) -> bool:
    return bool(re.fullmatch(r"embedding_(0|\d1)", name))


def to_tensors(batch: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(ids).long() for name, ids in batch.items()}


@torch.compiler.disable
def _apply_experts(w: Weights, x: torch.Tensor) -> torch.Tensor:
    logits, chosen = functional.linear(x, w["router"]).topk(2)
    gates, total = logits.softmax(-1), torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(w["wi"].unbind(), w["wo"].unbind(), strict=True)):
        rows, rank = torch.where(chosen == expert)
        output = functional.linear(functional.linear(x[rows], first).relu(), second)
        total.index_add_(0, rows, output * gates[rows, rank, None])
    return total


def apply_rms_norm(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, scale.shape, scale, 1e-6)


def compute_rotary_cos_sin(
    position: torch.Tensor, width: int, dtype: torch.dtype
) -> list[torch.Tensor]:
    angles = position[:, None] * 1e4 ** (-torch.arange(0, width, 2) / width)
    angles = torch.cat([-angles, angles], -1)
    return [angles.cos().to(dtype), angles.sin().to(dtype)]


def apply_rotary_embedding(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    return x * cos + x.roll(x.shape[-1] // 2, -1) * sin
