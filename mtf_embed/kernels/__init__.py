"""JAX functions that the `xla` engine links into a program in place of its named calls."""

# The logit of what is masked. It is finite, since a TPU's collectives multiply by zero.
MASK_VALUE = -1e30
