"""Loaded models: evaluation, scoring and generation."""
