"""Layouts, microbatches, and the lowering of a model onto a mesh of devices."""
