"""One module for each benchmark. `tools/benchmark.py` runs them."""
