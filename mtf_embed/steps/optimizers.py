"""Muon, Adam and Adafactor as fused mesh operations, with clipping and weight averaging."""

import collections
import math

from mtf_embed.compat import mtf, tf
from mtf_embed.config import optimizer_constants as constants
from mtf_embed.config.schema import Config
from mtf_embed.ops.base import Dims
from mtf_embed.ops.orthogonalize import orthogonalize
from mtf_embed.ops.slicewise import map_slices, map_slices_to_outputs
from mtf_embed.storage.variables import ITERATE_PREFIX, SLOT_MARK

Assignments = list[tuple[mtf.Tensor, mtf.Tensor]]


def _get_rate_factor(config: Config, weight: mtf.Tensor) -> float:
    """The learning rate of `weight`, relative to the schedule's.

    Tables start sqrt(d_model) times as large as the layers' matrices. Adafactor's steps grow with
    a weight's size, but Adam's would leave the tables nearly as they started.
    """
    is_muon = config.optimizer == "muon"
    if weight.shape.dimension_names[:1] != ["vocab"]:
        return constants.MUON_OTHER_FACTOR if is_muon and not _get_matrix_ranks(weight) else 1.0
    if config.table_rate_factor is not None:
        return config.table_rate_factor
    if is_muon:
        return constants.MUON_TABLE_FACTOR
    return math.sqrt(config.d_model) if config.optimizer == "adam" else 1.0


def _get_matrix_ranks(weight: mtf.Tensor) -> tuple[int, int] | None:
    """For a layer's map from or to the residual stream, its ranks of experts and of outputs."""
    names = weight.shape.dimension_names
    batch_rank = int(names[:1] == ["experts"])
    names = names[batch_rank:]
    if (
        "/layer_" not in weight.operation.name
        or len(names) < 2
        or "d_model" not in (names[0], names[-1])
    ):
        return None
    return batch_rank, 1 if names[0] == "d_model" else len(names) - 1


def update_weights(
    config: Config,
    gradients: dict[mtf.Tensor, mtf.Tensor],
    step: mtf.Tensor,
    learning_rate: mtf.Tensor,
    activation_dtype: tf.DType,
) -> tuple[mtf.Operation, mtf.Tensor]:
    """Returns the assignment that makes update number `step`, and the gradients' norm."""
    # By shape, so that they are orthogonalized together.
    matrices: dict[tuple, dict] = collections.defaultdict(dict)
    rules: dict[mtf.Tensor, _Adafactor | _Adam | _Muon] = {}
    for weight, gradient in gradients.items():
        if config.optimizer == "muon" and _get_matrix_ranks(weight):
            matrices[tuple(weight.shape)][weight] = gradient
        elif config.optimizer == "adafactor":
            rules[weight] = _Adafactor(weight, gradient)
        else:
            rules[weight] = _Adam(weight, gradient, constants.ADAM_BETAS[config.optimizer])
    rules |= {next(iter(group)): _Muon(group, activation_dtype) for group in matrices.values()}
    weight_decay = (
        constants.DEFAULT_WEIGHT_DECAYS[config.optimizer]
        if config.weight_decay is None
        else config.weight_decay
    )

    def compute_norm_and_factors(
        step: tf.Tensor, learning_rate: tf.Tensor, *squares: tf.Tensor
    ) -> list[tf.Tensor]:
        norm = tf.sqrt(tf.add_n(squares))
        limit = config.max_gradient_norm
        clip = limit / tf.maximum(norm, limit) if limit else 1.0
        return [
            norm,
            tf.stack([tf.cast(step, tf.float32), learning_rate, clip, weight_decay]),
        ]

    # Every update reads the norm, so none can start before all the gradients are done.
    outputs = [([], tf.float32), ([mtf.Dimension("factors", 4)], tf.float32)]
    norm, hyperparameters = map_slices_to_outputs(
        compute_norm_and_factors,
        [step, learning_rate, *(r.squared_norm for r in rules.values())],
        outputs,
    )
    updates = dict(
        pair
        for weight, rule in rules.items()
        for pair in rule.make_updates(hyperparameters, _get_rate_factor(config, weight))
    )
    if config.average_weights:
        updates |= dict(_update_average(x, updates[x], hyperparameters) for x in gradients)
    return mtf.Assign([x.operation for x in updates], list(updates.values())), norm


def _create_variable(weight: mtf.Tensor, suffix: str, dims: Dims) -> mtf.Tensor:
    name, zeros = (
        weight.operation.name.removeprefix(ITERATE_PREFIX) + suffix,
        tf.zeros_initializer(),
    )
    return mtf.get_variable(
        weight.mesh, name, mtf.Shape(list(dims)), initializer=zeros, trainable=False
    )


def _create_slot(weight: mtf.Tensor, name: str, dims: Dims) -> mtf.Tensor:
    return _create_variable(weight, SLOT_MARK + name, dims)


def _update_average(
    iterate: mtf.Tensor, updated: mtf.Tensor, hyperparameters: mtf.Tensor
) -> tuple[mtf.Tensor, mtf.Tensor]:
    """The average has the weight's own name, so all that reads a model reads it."""
    average = _create_variable(iterate, "", iterate.shape)
    return average, map_slices(
        _compute_average, [average, updated, hyperparameters], iterate.shape, fuse=True
    )


def _compute_average(
    average: tf.Tensor, weight: tf.Tensor, hyperparameters: tf.Tensor
) -> tf.Tensor:
    """Polynomial-decay averaging (Shamir and Zhang 2013), which needs no final step count."""
    return average + (weight - average) * (
        constants.AVERAGING_POWER / (hyperparameters[0] + constants.AVERAGING_POWER - 1)
    )


def _sum_squares(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(x))


def _apply_weight_decay(weight: tf.Tensor, hyperparameters: tf.Tensor) -> tf.Tensor:
    _, learning_rate, _, weight_decay = tf.unstack(hyperparameters)
    return weight * (1 - learning_rate * weight_decay) if weight.shape.rank > 1 else weight


class _Adam:
    """Kingma and Ba (2015), with decoupled weight decay."""

    def __init__(
        self, weight: mtf.Tensor, gradient: mtf.Tensor, betas: tuple[float, float]
    ) -> None:
        self._weight, self._gradient, self._betas = weight, gradient, betas
        self.squared_norm = map_slices(_sum_squares, [gradient], [], fuse=True)

    def make_updates(self, hyperparameters: mtf.Tensor, rate_factor: float) -> Assignments:
        shape = self._weight.shape
        variables = [
            self._weight,
            _create_slot(self._weight, "m", shape),
            _create_slot(self._weight, "v", shape),
        ]
        inputs = [*variables, self._gradient, hyperparameters]
        values = map_slices_to_outputs(
            _update_adam,
            inputs,
            [(shape, tf.float32)] * 3,
            fuse=True,
            betas=self._betas,
            rate_factor=rate_factor,
        )
        return list(zip(variables, values, strict=True))


def _update_adam(
    weight: tf.Tensor,
    mean: tf.Tensor,
    variance: tf.Tensor,
    gradient: tf.Tensor,
    hyperparameters: tf.Tensor,
    *,
    betas: tuple[float, float],
    rate_factor: float,
) -> list[tf.Tensor]:
    step, learning_rate, clip, _ = tf.unstack(hyperparameters)
    beta1, beta2 = betas
    mean = beta1 * mean + (1 - beta1) * clip * gradient
    variance = beta2 * variance + (1 - beta2) * tf.square(clip * gradient)
    deviation = tf.sqrt(variance * (1 / (1 - beta2**step))) + constants.ADAM_EPSILON
    step_size = rate_factor * learning_rate / (1 - beta1**step)
    return [
        _apply_weight_decay(weight, hyperparameters) - step_size * mean / deviation,
        mean,
        variance,
    ]


class _Muon:
    """Jordan et al. (2024): orthogonalized Nesterov momentum, for matrices of one shape."""

    def __init__(self, gradients: dict[mtf.Tensor, mtf.Tensor], dtype: tf.DType) -> None:
        self._gradients, self._dtype = gradients, dtype
        squares = [map_slices(_sum_squares, [x], [], fuse=True) for x in gradients.values()]
        self.squared_norm = map_slices(lambda *x: tf.add_n(x), squares, [])

    def make_updates(self, hyperparameters: mtf.Tensor, rate_factor: float) -> Assignments:
        weights, updates, directions = list(self._gradients), [], []
        shape, (batch_rank, row_rank) = weights[0].shape, _get_matrix_ranks(weights[0]) or (0, 0)
        for weight, gradient in self._gradients.items():
            inputs = [_create_slot(weight, "momentum", shape), gradient, hyperparameters]
            momentum, direction = map_slices_to_outputs(
                _update_momentum, inputs, [(shape, tf.float32)] * 2, fuse=True
            )
            updates.append((inputs[0], momentum))
            directions.append(direction)
        sizes = shape.to_integer_list[batch_rank:]
        # A map to more outputs than inputs changes each output as much as a square one does.
        factor = rate_factor * math.sqrt(
            max(math.prod(sizes[:row_rank]) / math.prod(sizes[row_rank:]), 1)
        )
        for weight, direction in zip(
            weights, orthogonalize(directions, batch_rank, row_rank, self._dtype), strict=True
        ):
            inputs = [weight, direction, hyperparameters]
            updates.append(
                (weight, map_slices(_apply_update, inputs, shape, fuse=True, factor=factor))
            )
        return updates


def _update_momentum(
    momentum: tf.Tensor, gradient: tf.Tensor, hyperparameters: tf.Tensor
) -> list[tf.Tensor]:
    gradient *= hyperparameters[2]
    momentum = constants.MUON_MOMENTUM * momentum + gradient
    return [momentum, constants.MUON_MOMENTUM * momentum + gradient]


def _apply_update(
    weight: tf.Tensor, direction: tf.Tensor, hyperparameters: tf.Tensor, *, factor: float
) -> tf.Tensor:
    return _apply_weight_decay(weight, hyperparameters) - factor * hyperparameters[1] * direction


class _Adafactor:
    """Shazeer and Stern (2018). A tensor's last dimension is its columns, the others its rows."""

    def __init__(self, weight: mtf.Tensor, gradient: mtf.Tensor) -> None:
        self._weight, self._gradient = weight, gradient
        parts = [(weight.shape[:-1], tf.float32), (weight.shape[-1:], tf.float32)]
        self._squares = map_slices_to_outputs(
            _sum_row_and_column_squares, [gradient], parts, fuse=True
        )
        self.squared_norm = map_slices(tf.reduce_sum, self._squares[1:], [])

    def make_updates(self, hyperparameters: mtf.Tensor, rate_factor: float) -> Assignments:
        weight, size = self._weight, self._weight.size
        slots = [
            _create_slot(weight, name, x.shape) for name, x in zip("rc", self._squares, strict=True)
        ]
        rows, columns = (
            map_slices(
                _update_running_mean,
                [slot, squares, hyperparameters],
                slot.shape,
                count=size // slot.size,
            )
            for slot, squares in zip(slots, self._squares, strict=True)
        )
        total = map_slices(tf.reduce_sum, [columns], []) * (1 / columns.size)
        inputs = [weight, self._gradient, rows, columns, total, hyperparameters]
        squares = map_slices_to_outputs(
            _sum_adafactor_squares, inputs, [([], tf.float32)] * 2, fuse=True
        )
        updated = map_slices(
            _update_adafactor,
            inputs + squares,
            weight.shape,
            fuse=True,
            size=size,
            rate_factor=rate_factor,
        )
        return [(weight, updated), (slots[0], rows), (slots[1], columns)]


def _sum_row_and_column_squares(gradient: tf.Tensor) -> list[tf.Tensor]:
    squares = tf.square(gradient)
    return [tf.reduce_sum(squares, -1), tf.reduce_sum(squares, list(range(squares.shape.rank - 1)))]


def _update_running_mean(
    old: tf.Tensor, squares: tf.Tensor, hyperparameters: tf.Tensor, *, count: int
) -> tf.Tensor:
    step, _, clip, _ = tf.unstack(hyperparameters)
    new_weight = step**-constants.ADAFACTOR_DECAY_POWER
    return (1 - new_weight) * old + new_weight * (
        squares * (clip * clip / count) + constants.ADAFACTOR_EPSILON
    )


def _compute_direction(
    gradient: tf.Tensor,
    rows: tf.Tensor,
    columns: tf.Tensor,
    mean: tf.Tensor,
    hyperparameters: tf.Tensor,
) -> tf.Tensor:
    return gradient * (hyperparameters[2] * tf.rsqrt(rows / mean))[..., None] * tf.rsqrt(columns)


def _sum_adafactor_squares(weight: tf.Tensor, *rest: tf.Tensor) -> list[tf.Tensor]:
    return [_sum_squares(weight), _sum_squares(_compute_direction(*rest))]


def _update_adafactor(
    weight: tf.Tensor, *rest: tf.Tensor, size: int, rate_factor: float
) -> tf.Tensor:
    *inputs, weight_square, direction_square = rest
    hyperparameters = inputs[-1]
    scale = tf.maximum(tf.sqrt(weight_square / size), constants.ADAFACTOR_MIN_SCALE)
    step_size = (
        rate_factor * hyperparameters[1] * scale / tf.maximum(tf.sqrt(direction_square / size), 1.0)
    )
    return _apply_weight_decay(weight, hyperparameters) - step_size * _compute_direction(*inputs)
