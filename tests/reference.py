"""The model in plain float64 PyTorch, one example and one position at a time."""

import dataclasses
import math

import torch

import mtf_embed
from mtf_embed.storage.checkpoints import read_weights


def tensors(weights):
    return {k: torch.tensor(v, dtype=torch.float64, requires_grad=True) for k, v in weights.items()}


def get_cluster_vectors(weights, name, count):
    """Each cluster's rows at the model's width."""
    vectors = []
    for index in range(count):
        stem = f"{name}_{index}"
        if f"{stem}_wide" in weights:
            vectors.append(weights[f"{stem}_wide"])
        elif stem in weights:
            vectors.append(weights[stem])
        else:
            vectors.append(weights[f"{stem}1"] @ weights[f"{stem}2"])
    return vectors


def get_input_table(vectors):
    head_size = len(vectors[0]) - (len(vectors) - 1)
    return torch.cat([vectors[0][:head_size], *vectors[1:]])


def log_probs(vectors, hidden):
    head, *tails = ((hidden @ v.T / hidden.shape[-1] ** 0.5).log_softmax(-1) for v in vectors)
    size = head.shape[-1] - len(tails)
    parts = [tail + head[..., size + i, None] for i, tail in enumerate(tails)]
    return torch.cat([head[..., :size], *parts], -1)


def compute_summed_loss(vectors, hidden, targets, smoothing=0.0, z_loss=0.0):
    total = hidden.sum() * 0
    owners = [0] * (len(vectors[0]) - len(vectors) + 1)
    owners += [i for i, v in enumerate(vectors) if i for _ in v]
    for state, target in zip(hidden.reshape(-1, hidden.shape[-1]), targets.ravel(), strict=True):
        if target > 0:
            scores = log_probs(vectors, state)
            total = total - (1 - smoothing) * scores[target] - smoothing * scores.mean()
            for cluster in {0, owners[target]}:
                logits = vectors[cluster] @ state / len(state) ** 0.5
                total = total + z_loss * logits.logsumexp(0) ** 2
    return total


class Transformer:
    def __init__(self, config, weights):
        self.config, self.weights = config, tensors(weights)
        count = len(config.clusters)
        self.table = get_input_table(get_cluster_vectors(self.weights, "embedding", count))
        output = "embedding" if config.tie_embeddings else "softmax"
        self.vectors = get_cluster_vectors(self.weights, output, count)

    def hidden(self, inputs, source=None):
        """The decoder's output for one example."""
        encoded = None if source is None else self._run_stack("encoder", source, None)
        return self._run_stack("decoder", inputs, encoded)

    def log_probs(self, inputs, source=None):
        return log_probs(self.vectors, self.hidden(inputs, source))

    def _apply_norm(self, x, name):
        if self.config.norm == "layer":
            affine = self.weights[name], self.weights[f"{name}_bias"]
            return torch.nn.functional.layer_norm(x, x.shape[-1:], *affine, 1e-6)
        return torch.nn.functional.rms_norm(x, x.shape[-1:], self.weights[name], 1e-6)

    def _run_stack(self, side, ids, encoded):
        x = self.table[list(ids)]
        if self.config.positions == "learned":
            x = x + self.weights[f"{side}/positions"][: len(ids)]
        if self.config.positions == "grid":
            grid = self.weights[f"{side}/rows"][:, None] + self.weights[f"{side}/columns"]
            x = x + grid.flatten(0, 1)[: len(ids)]
        for index, entry in enumerate(getattr(self.config, f"{side}_layers")):
            overrides = {"layer": entry} if isinstance(entry, str) else dict(entry)
            kind, config = overrides.pop("layer"), dataclasses.replace(self.config, **overrides)
            scope = f"{side}/layer_{index:03d}/"
            own = {k.split("/")[-1]: v for k, v in self.weights.items() if k.startswith(scope)}
            y = self._apply_norm(x, f"{scope}norm")
            if kind.endswith("att"):
                x = x + self._attend(config, side, kind, own, y, encoded)
            else:
                x = x + getattr(self, f"_{kind}")(own, y)
        return self._apply_norm(x, f"{side}/final_norm")

    def _drd(self, w, x):
        return (x @ w["wi"].T).relu() @ w["wo"].T

    def _gated_gelu(self, w, x):
        gate = torch.nn.functional.gelu(x @ w["gate"].T, approximate="tanh")
        return (gate * (x @ w["wi"].T)) @ w["wo"].T

    def _moe(self, w, x):
        outputs = []
        for token in x:
            logits, experts = (w["router"] @ token).topk(2)
            results = [w["wo"][e] @ (w["wi"][e] @ token).relu() for e in experts]
            outputs.append(logits.softmax(0) @ torch.stack(results))
        return torch.stack(outputs)

    def _attend(self, config, side, kind, w, x, encoded):
        source = encoded if kind == "enc_att" else x
        positions = None if kind == "enc_att" else config.positions
        q = torch.einsum("td,hkd->thk", x, w["q"])
        k, v = (torch.einsum("td,hkd->thk", source, w[name]) for name in "kv")
        if positions == "rotary":
            q, k = _apply_rotary_embedding(q), _apply_rotary_embedding(k)
        memory = [(s, k[s], v[s]) for s in range(len(source))]
        if kind == "compressed_att":
            f = config.compression_factor
            ends = range(f, len(x) + 1, f)
            memory = [(end - 1, k[end - f : end].mean(0), v[end - f : end].mean(0)) for end in ends]

        outputs = []
        for t, query in enumerate(q):
            logits, values = [], []
            for s, key, value in memory:
                if side == "decoder" and kind != "enc_att" and s > t:
                    continue
                if kind == "local_att" and abs(t - s) >= config.local_attention_window_size:
                    continue
                logit = (query * key).sum(-1) / config.d_kv**0.5
                logits.append(
                    logit + (self._get_relative_bias(side, s - t) if positions == "relative" else 0)
                )
                values.append(value)
            if kind == "compressed_att":
                logits.append(torch.zeros_like(query[:, 0]))
                values.append(torch.zeros_like(query))
            outputs.append((torch.stack(logits).softmax(0)[..., None] * torch.stack(values)).sum(0))
        return torch.einsum("thk,dhk->td", torch.stack(outputs), w["o"])

    def _get_relative_bias(self, side, offset):
        (table,) = (v for k, v in self.weights.items() if k.startswith(side) and "bias" in k)
        buckets = len(table) if side == "decoder" else len(table) // 2
        exact, distance = buckets // 2, abs(offset)
        if distance >= exact:
            log_distance = math.log(distance / exact) / math.log(
                self.config.relative_max_distance / exact
            )
            distance = min(exact + int(log_distance * (buckets - exact) + 1e-6), buckets - 1)
        return table[distance + buckets * (offset > 0)]


def _apply_rotary_embedding(x):
    half = x.shape[-1] // 2
    angles = torch.arange(len(x))[:, None, None] * 1e4 ** (-torch.arange(half).double() / half)
    rotated = torch.complex(x[..., :half], x[..., half:]) * torch.polar(
        torch.ones_like(angles), angles
    )
    return torch.cat([rotated.real, rotated.imag], -1)


def load_pair(directory, **values):
    """The loaded model, and its reference."""
    model = mtf_embed.load(directory, **values)
    return model, Transformer(model.config, read_weights(directory / "checkpoints"))


def compute_windowed_log_probs(model, inputs, length, stride):
    """[inputs, vocabulary], by a plain loop over windows."""
    rows = []
    for start in range(0, len(inputs), stride):
        rows += model.log_probs(inputs[start : start + length])[len(rows) - start :]
    return torch.stack(rows).detach()
