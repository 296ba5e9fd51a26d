"""Mesh TensorFlow operations that index where upstream multiplies by one-hot matrices."""
