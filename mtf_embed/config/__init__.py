"""The settings of a run: their schema, and how gin files and bindings set them."""
