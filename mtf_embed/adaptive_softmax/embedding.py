"""The adapter for upstream's embedding protocol, whose `context` may be a mock."""

from collections.abc import Sequence
from typing import Any, Literal

import gin

from mtf_embed.adaptive_softmax.softmax import AdaptiveSoftmax
from mtf_embed.compat import mtf, tf
from mtf_embed.config.clusters import ClusterSpec, make_standard_clusters, parse_clusters
from mtf_embed.errors import UsageError


@gin.configurable(module=__package__)
class AdaptiveSoftmaxVocabEmbedding(AdaptiveSoftmax):
    """The adaptive softmax as one of upstream's vocabulary embeddings.

    Args:
      mesh, vocab_dim, output_dim, variable_dtype, name, ensemble_dim: as for upstream's vocabulary
        embeddings. Ensembles are not supported.
      clusters: one dict for each run of consecutive ids, the head first, with `token_count` and
        optionally `embedding_size` and `length_projection_factor`; or "standard".
      tail_dropout_rate: dropout on the tails' inputs, in training.
      vocab_divisor: the counts may stop short of `vocab_dim` if that is their sum rounded up to a
        multiple of this. The extra ids get no probability.
    """

    def __init__(
        self,
        mesh: mtf.Mesh,
        vocab_dim: mtf.Dimension,
        output_dim: mtf.Dimension,
        variable_dtype: mtf.VariableDType,
        name: str,
        ensemble_dim: mtf.Dimension | None,
        clusters: Sequence[ClusterSpec] | Literal["standard"] = gin.REQUIRED,
        tail_dropout_rate: float = 0.0,
        vocab_divisor: int = 1,
    ) -> None:
        if ensemble_dim is not None:
            raise UsageError("The adaptive softmax has one set of tables: it can't be an ensemble.")
        if not 0 <= tail_dropout_rate < 1:
            raise UsageError(f"tail_dropout_rate must be in [0, 1), not {tail_dropout_rate!r}.")
        if clusters == "standard":
            clusters = make_standard_clusters(vocab_dim.size, output_dim.size)
        parsed = parse_clusters(clusters, vocab_dim.size, output_dim.size, vocab_divisor)
        super().__init__(
            mesh, vocab_dim, output_dim, variable_dtype, name, parsed, tail_dropout_rate
        )

    def hidden_to_logits(self, hidden: mtf.Tensor, context: Any) -> mtf.Tensor:
        """`hidden` itself in training, where the loss does the rest; else `log_probs`."""
        if context is not None and isinstance(context.shared_params, dict):
            # Upstream's language model does not put its embedding where the loss looks.
            context.shared_params.setdefault("embedding", self)
        if context is not None and context.mode == "train":
            # Only these scopes tell that upstream's StudentTeacher is the caller.
            if tf.get_variable_scope().name.startswith(("student/", "teacher/")):
                raise UsageError(
                    "Distillation needs every token's full logits, which the adaptive softmax "
                    "never computes in training."
                )
            return hidden
        if context is not None and context.mode in ("first_part", "incremental"):
            # Upstream's clusters also cover its padding ids, which decoding must not choose.
            size = getattr(context.model, "output_vocab_size_unpadded", None)
            return self.log_probs(hidden, size if isinstance(size, int) else None)
        return self.log_probs(hidden)
