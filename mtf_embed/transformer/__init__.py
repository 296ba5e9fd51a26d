"""A small transformer whose layers follow the call protocol of `mesh_tensorflow.transformer`."""
