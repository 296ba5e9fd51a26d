"""Sampling and beam search, in plain TensorFlow, over any model that can take one step."""
