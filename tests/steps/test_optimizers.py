import functools

import numpy as np
import pytest
import torch

from mtf_embed import Config
from mtf_embed.config.optimizer_constants import MUON_TABLE_FACTOR, NEWTON_SCHULZ_COEFFICIENTS
from mtf_embed.training.schedule import compute_learning_rate
from tests import reference
from tests.harness import (
    Harness,
    assert_all_close,
    make_config,
    make_random_examples,
    pack_examples,
)

LIMITS = {"max_gradient_norm": 0.5, "weight_decay": 0.1}


class ReferenceAdafactor:
    """Algorithm 4 of Shazeer and Stern (2018), without momentum."""

    def __init__(self, weights, tables, gain, lr, weight_decay):
        self.weights, self.rate, self.decay, self.count = weights + tables, lr, weight_decay, 0
        self.means = {weight: [0, 0] for weight in self.weights}
        self.gains = dict.fromkeys(tables, gain)

    @torch.no_grad()
    def step(self):
        self.count += 1
        share = self.count**-0.8
        for weight in self.weights:
            gradient = weight.grad.reshape(-1, weight.shape[-1])
            self.means[weight] = rows, columns = [
                (1 - share) * old + share * (gradient.square() + 1e-30).mean(axis, keepdim=True)
                for old, axis in zip(self.means[weight], (1, 0), strict=True)
            ]
            direction = gradient / (rows * columns / rows.mean()).sqrt()
            direction /= max(1, direction.square().mean().sqrt())
            length = (
                self.gains.get(weight, 1) * self.rate * max(1e-3, weight.square().mean().sqrt())
            )
            weight *= 1 - self.rate * self.decay * (weight.ndim > 1)
            weight -= length * direction.reshape(weight.shape)


def create_adam(weights, tables, gain, lr, weight_decay, beta2=0.98):
    vectors = {"params": [x for x in weights if x.ndim == 1], "weight_decay": 0}
    matrices = {"params": [x for x in weights if x.ndim > 1]}
    faster = {"params": tables, "lr": lr * gain, "weight_decay": weight_decay / gain}
    return torch.optim.AdamW(
        [vectors, matrices, faster], lr, (0.9, beta2), weight_decay=weight_decay
    )


def orthogonalize_by_svd(matrix):
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / values.norm(4, dim=-1, keepdim=True)
    for a, b, c in NEWTON_SCHULZ_COEFFICIENTS:
        values = a * values + b * values**3 + c * values**5
    return left * values[..., None, :] @ right


class ReferenceMuon:
    """Jordan et al. (2024). `matrices` maps each weight to its shape as a batch of matrices."""

    def __init__(self, matrices, weights, tables, gain, lr, weight_decay):
        self.matrices, self.rate, self.decay = matrices, lr, weight_decay
        self.momenta = dict.fromkeys(matrices, 0)
        others = [x for x in weights if x not in matrices]
        self.adam = create_adam(others, tables, gain * 4, lr / 4, weight_decay * 4, beta2=0.998)

    @torch.no_grad()
    def step(self):
        self.adam.step()
        for weight, shape in self.matrices.items():
            self.momenta[weight] = 0.9 * self.momenta[weight] + weight.grad
            direction = orthogonalize_by_svd((weight.grad + 0.9 * self.momenta[weight]).view(shape))
            weight *= 1 - self.rate * self.decay
            weight -= self.rate * max(shape[-2] / shape[-1], 1) ** 0.5 * direction.view_as(weight)


def train_reference(config, weights, fields, create_optimizer, gain):
    """The float64 weights after each of three steps."""
    leaves, history = reference.tensors(weights), []
    tables = ["embedding_0", "embedding_11", "embedding_2"]
    others = [leaf for key, leaf in leaves.items() if key not in tables]
    if create_optimizer is ReferenceMuon:
        shapes = {"q": (16, 8), "k": (16, 8), "v": (16, 8), "o": (8, 16), "router": (4, 8)}
        shapes |= {"wi": (-1, 16, 8), "wo": (-1, 8, 16)}
        matrices = {
            x: shapes[name] for key, x in leaves.items() if (name := key.split("/")[-1]) in shapes
        }
        create_optimizer = functools.partial(ReferenceMuon, matrices)
    optimizer = create_optimizer(others, [leaves[key] for key in tables], gain, 0.01, 0.1)
    for _ in range(3):
        model = reference.Transformer(config, weights)
        hidden = model.hidden([1, *fields[0][:-1]])
        (reference.compute_summed_loss(model.vectors, hidden, np.array(fields[0])) / 16).backward()
        assert torch.nn.utils.clip_grad_norm_(model.weights.values(), 0.5) > 0.5
        for key, leaf in leaves.items():
            leaf.grad = model.weights[key].grad
        optimizer.step()
        weights = {key: leaf.detach().numpy().copy() for key, leaf in leaves.items()}
        history.append(weights)
    return history


@pytest.mark.parametrize(
    ("name", "create_optimizer", "factor", "gain"),
    [
        ("adam", create_adam, None, 8**0.5),
        ("adam", create_adam, 1, 1),
        ("adafactor", ReferenceAdafactor, None, 1),
        ("adafactor", ReferenceAdafactor, 2.0, 2),
    ],
)
def test_clipped_and_decayed_steps_equal_the_reference(name, create_optimizer, factor, gain):
    config = make_config(
        decoder_layers=["att", "drd"], optimizer=name, table_rate_factor=factor, **LIMITS
    )
    harness, (fields,) = Harness(config), make_random_examples(config, [16])
    *_, weights = train_reference(config, harness.weights, fields, create_optimizer, gain)
    trained = harness.train(pack_examples(config, [[fields]]), 3)
    assert_all_close({key: trained[key] for key in weights}, weights, 2e-5)


@pytest.mark.parametrize(
    "mesh",
    [
        {},
        {"mesh_shape": "batch:2,model:2"},
        {"mesh_shape": "batch:2,model:2", "engine": "xla"},
        {"mesh_shape": "heads:2,d_ff:2", "engine": "xla"},
    ],
    ids=str,
)
def test_averaged_muon_equals_the_reference(mesh):
    values = {"optimizer": "muon", "average_weights": True, "balancing_loss": 0.0}
    config = make_config(decoder_layers=["att", "drd", "moe"], **values, **LIMITS, **mesh)
    harness, (fields,) = Harness(config), make_random_examples(config, [16])
    history = train_reference(config, harness.weights, fields, ReferenceMuon, MUON_TABLE_FACTOR)
    # Step t enters with the weight 8 / (t + 7), and scales the earlier ones by the remainder.
    fractions = [2 / 10 * 1 / 9, 2 / 10 * 8 / 9, 8 / 10]
    expected = {key: np.average([x[key] for x in history], 0, fractions) for key in history[0]}
    trained = harness.train(pack_examples(config, [[fields]]), 3)
    assert_all_close({key: trained[key] for key in expected}, expected, 2e-5)


def test_newton_schulz_brings_the_singular_values_near_one():
    matrix = torch.randn(64, 256, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    values = torch.linalg.svdvals(orthogonalize_by_svd(matrix * torch.logspace(0, -1, 64)[:, None]))
    assert values.min() > 0.6 and values.max() < 1.4


@pytest.mark.parametrize(
    ("decay", "rates"),
    [
        ("rsqrt", [1, 2, 2, 1]),
        ("linear", [1, 2, 1.5, 0.01]),
        ("cosine", [1, 2, 1 + 0.5**0.5, 1 + np.cos(0.995 * np.pi)]),
        ("none", [1, 2, 2, 2]),
    ],
)
def test_learning_rate_schedule(decay, rates):
    config = Config(learning_rate=2.0, warmup_steps=10, decay=decay, decay_steps=100)
    assert [compute_learning_rate(config, step) for step in (5, 10, 35, 400)] == pytest.approx(
        rates
    )
