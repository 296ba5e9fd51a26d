"""The adaptive softmax of Grave et al. (2017), under upstream's names."""

from mtf_embed.adaptive_softmax.embedding import AdaptiveSoftmaxVocabEmbedding
from mtf_embed.adaptive_softmax.loss_fn import adaptive_softmax_loss_fn

__all__ = ["AdaptiveSoftmaxVocabEmbedding", "adaptive_softmax_loss_fn"]
