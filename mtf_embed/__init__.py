"""Transformers with very large vocabularies, on Mesh TensorFlow."""

import importlib
import os
from typing import Any

__version__ = "0.4.0"

# Here, since JAX would set a level at which TensorFlow reports each library that it lacks.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

# Imported on first use: TensorFlow takes seconds to load, and `--help` does not need it.
_EXPORT_MODULES = {
    "Config": "config.schema",
    "Layer": "transformer.layer",
    "Layers": "transformer.model",
    "Transformer": "transformer.model",
    "UsageError": "errors",
    "Vectors": "data.vectors",
    "WordVocabulary": "data.words",
    "compile": "training.compilation",
    "export": "convert.exporting",
    "gumbel_softmax": "transformer.soft",
    "import_estimator": "convert.estimator_checkpoint",
    "import_t5": "convert.huggingface_t5",
    "load": "inference.loading",
    "load_transformers": "convert.mesh_graph",
    "plan": "training.plan",
    "register_layer": "transformer.stack",
    "segments_from_lengths": "transformer.soft",
    "serialize_num_microbatches": "mesh.microbatches",
    "serve": "serving.app",
    "train": "training.loop",
}
__all__ = sorted(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_EXPORT_MODULES[name]}"), name)
