"""The model directory and its checkpoints."""
