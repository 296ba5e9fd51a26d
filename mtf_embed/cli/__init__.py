"""The `mtf-embed` command."""
