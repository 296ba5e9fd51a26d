"""The learning rate at each step, and the number of steps."""

import math

from mtf_embed.config.gin_loader import Settings
from mtf_embed.config.optimizer_constants import DEFAULT_LEARNING_RATES
from mtf_embed.config.schema import Config
from mtf_embed.errors import UsageError

_FINE_TUNING_FACTOR, _FINE_TUNING_WARMUP_STEPS = 0.25, 20
# With early stopping and no other limit.
_MAX_EPOCHS = 1000


def compute_learning_rate(config: Config, step: int) -> float:
    """The rate of update number `step`, from 1. It never depends on where a run is to stop."""
    peak_rate = config.learning_rate
    if peak_rate is None:
        peak_rate = DEFAULT_LEARNING_RATES[config.optimizer]
    if step < config.warmup_steps:
        return peak_rate * step / config.warmup_steps
    # The last step of a decay still trains.
    progress = min(step - config.warmup_steps, config.decay_steps - 0.5) / config.decay_steps
    factors = {
        "rsqrt": math.sqrt(min(config.decay_steps / step, 1.0)),
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "none": 1.0,
    }
    return peak_rate * factors[config.decay]


def require_positive_rates(config: Config) -> None:
    last_step = config.warmup_steps + config.decay_steps
    if config.decay in ("linear", "cosine") and config.steps > last_step:
        raise UsageError(
            f"steps is {config.steps}, but the {config.decay} decay reaches a learning rate of 0 "
            f"after step {last_step}. Set decay_steps to {config.steps - config.warmup_steps}."
        )


def apply_fine_tuning_defaults(settings: Settings) -> Settings:
    """The parent's schedule was made for its own run, and its peak would undo much of that."""
    config, parent, defaults = settings.config, settings.saved_config, Config()
    assert parent
    rate = DEFAULT_LEARNING_RATES[config.optimizer] * _FINE_TUNING_FACTOR
    values = {
        name: getattr(defaults, name)
        for name in ("steps", "decay", "decay_steps", "early_stopping_validations")
    }
    values["warmup_steps"] = min(parent.warmup_steps, _FINE_TUNING_WARMUP_STEPS)
    if config.optimizer == parent.optimizer:
        values["learning_rate"] = min(rate, parent.learning_rate or rate)
    else:
        values |= {"learning_rate": rate, "table_rate_factor": None, "weight_decay": None}
    return settings.with_values(
        **{k: v for k, v in values.items() if k not in settings.given_names}
    )


def resolve_steps(settings: Settings, row_count: int, step: int, tokens_read: int) -> Settings:
    """Turns `epochs` into `steps`, for a run at `step`. With both, the lower limit holds."""
    config, has_steps = settings.config, "steps" in settings.given_names
    epochs = config.epochs
    is_stopping_given = "early_stopping_validations" in settings.given_names
    if epochs is None and is_stopping_given and config.early_stopping_validations and not has_steps:
        epochs = _MAX_EPOCHS
    if epochs is None:
        return settings
    remaining_rows = max(epochs * row_count - tokens_read // config.sequence_length, 0)
    steps = step + math.ceil(remaining_rows / config.batch_size)
    return settings.with_values(steps=min(steps, config.steps) if has_steps else steps)
