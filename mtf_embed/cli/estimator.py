"""Hands a command line to t5's own main function, which calls upstream's `utils.run`."""

import importlib
from collections.abc import Sequence

from absl import app, flags

from mtf_embed.compat import tf


def run_estimator(arguments: Sequence[str]) -> None:
    importlib.import_module("mtf_embed.t5")
    from t5.models import mesh_transformer_main

    bindings = {
        "mesh_shape": flags.DEFINE_string("mesh_shape", None, "Sets utils.run.mesh_shape."),
        "layout_rules": flags.DEFINE_string("layout", None, "Sets utils.run.layout_rules."),
    }

    def main(positional: list[str]) -> None:
        if positional[1:]:
            raise app.UsageError(f"Unexpected argument {positional[1]!r}.")
        overrides = [
            f"utils.run.{k} = {v.value!r}" for k, v in bindings.items() if v.value is not None
        ]
        flags.FLAGS["gin_param"].value = [*(flags.FLAGS["gin_param"].value or []), *overrides]
        mesh_transformer_main.main(positional)

    tf.disable_v2_behavior()
    tf.logging.set_verbosity(tf.logging.INFO)
    app.run(main, ["mtf-embed estimator", *arguments])
