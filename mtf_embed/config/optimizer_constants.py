"""The optimizers' hyperparameters that are not settings, and the defaults that depend on one."""

DEFAULT_LEARNING_RATES = {"muon": 0.02, "adam": 0.001, "adafactor": 0.01}
DEFAULT_WEIGHT_DECAYS = {"muon": 0.1, "adam": 0.0, "adafactor": 0.0}

# By optimizer. Beside Muon, Adam mostly trains tables, whose rare rows need a higher beta2.
ADAM_BETAS = {"adam": (0.9, 0.98), "muon": (0.9, 0.998)}
ADAM_EPSILON = 1e-8
ADAFACTOR_DECAY_POWER, ADAFACTOR_EPSILON, ADAFACTOR_MIN_SCALE = 0.8, 1e-30, 1e-3

MUON_MOMENTUM = 0.9
# Adam's learning rates beside Muon's: for the tables, and for all else.
MUON_TABLE_FACTOR, MUON_OTHER_FACTOR = 2.5, 0.25
# Each iteration maps a singular value x to a x + b x^3 + c x^5: the minimax fit of 1 on the range
# that the last one left (Amsel et al. 2025), with a margin for bfloat16. Together they take
# 0.01 to 1 into 0.71 to 1.29.
NEWTON_SCHULZ_COEFFICIENTS = [
    (7.237, -19.62, 13.787),
    (3.876, -3.244, 0.713),
    (2.675, -1.925, 0.421),
]

AVERAGING_POWER = 8  # The average spans about the last 1 / AVERAGING_POWER of the steps so far.
