"""A stateless PRNG: each random number is a hash of a seed and of its coordinates."""

from typing import Any

from mtf_embed.compat import tf


def _mix_hash(state: tf.Tensor, value: Any) -> tf.Tensor:
    """Folds `value` into a 32-bit hash, with the constants of MurmurHash3's finalizer."""
    state += tf.cast(value, tf.uint32) * tf.constant(0x9E3779B9, tf.uint32)
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        state = tf.bitwise.bitwise_xor(state, tf.bitwise.right_shift(state, shift))
        state *= tf.constant(multiplier, tf.uint32)
    return state


def hash_coordinates(seed: tf.Tensor, *coordinates: Any) -> tf.Tensor:
    """Well-mixed int32s, one for each combination of the broadcast `coordinates`."""
    state = tf.cast(seed, tf.uint32)
    for coordinate in coordinates:
        state = _mix_hash(state, coordinate)
    return tf.bitcast(state, tf.int32)


def keys_to_uniform(keys: tf.Tensor) -> tf.Tensor:
    """Maps random keys to uniform values in (0, 1)."""
    return (tf.cast(keys // 2**9 + 2**22, tf.float32) + 0.5) * 2.0**-23
