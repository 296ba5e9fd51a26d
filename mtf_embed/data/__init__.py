"""Text files in, batches of ids out."""
