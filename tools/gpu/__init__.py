"""Checks and benchmarks the `xla` engine on a machine that has no TensorFlow."""
