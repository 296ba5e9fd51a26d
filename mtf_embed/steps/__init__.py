"""The programs that run on the mesh: training, scoring and decoding."""
