"""Import this before t5 or `mesh_tensorflow.transformer` to use the files in gin/t5/.

Gin matches names by their suffix, so none of these is one that upstream registers.
"""

from mtf_embed import adaptive_softmax  # noqa: F401
from mtf_embed.compat import HAS_ESTIMATOR, patch_estimator_text_output
from mtf_embed.config import gin_extensions  # noqa: F401
from mtf_embed.config.layer_references import register_selectors
from mtf_embed.errors import UsageError

if not HAS_ESTIMATOR:
    raise UsageError(
        "This TensorFlow has no Estimator. In a new environment on Python 3.11, run "
        'pip install ".[estimator]" in a clone of mtf_embed, which brings TensorFlow 2.15.'
    )

patch_estimator_text_output()
register_selectors()
