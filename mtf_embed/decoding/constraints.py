"""`min_tokens`, `no_repeat_ngram_size` and stop strings, with the meanings of transformers."""

from collections.abc import Callable

from mtf_embed.compat import tf
from mtf_embed.ops.base import get_shape_list
from mtf_embed.special_tokens import END_ID, PAD_ID


class Constraints:
    """The methods take the indices of `prompts`, and new `tokens` of [prompts, beams, capacity].

    Args:
      history: [prompts, length], what the decoder has read before the first new token.
      history_lengths, min_tokens: [prompts].
      ngram_size: a scalar; 0 for none.
      find_stops: maps [rows, width] ids and their length to whether each ends in a stop string.
    """

    def __init__(
        self,
        history: tf.Tensor,
        history_lengths: tf.Tensor,
        min_tokens: tf.Tensor,
        ngram_size: tf.Tensor,
        find_stops: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
    ) -> None:
        self._min_tokens, self._ngram_size, self._find_stops = min_tokens, ngram_size, find_stops
        # With the padding on the left, every row's new tokens start at the same index.
        self._width = get_shape_list(history)[1]
        indices = tf.range(self._width) - self._width + history_lengths[:, None]
        aligned = tf.gather(history, tf.maximum(indices, 0), batch_dims=1)
        self._history = tf.where_v2(indices >= 0, aligned, PAD_ID)

    def _join(self, prompts: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
        _, beams, capacity = get_shape_list(tokens)
        history = tf.tile(tf.gather(self._history, prompts)[:, None], [1, beams, 1])
        return tf.reshape(tf.concat([history, tokens], 2), [-1, self._width + capacity])

    def get_banned_ids(self, prompts: tf.Tensor, tokens: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
        """For each hypothesis, the ids that can't be its token at `step`, among padding."""
        ids = self._join(prompts, tokens)
        indices = tf.range(get_shape_list(ids)[1])

        def match_earlier_token(distance: tf.Tensor, banned: tf.Tensor) -> tuple[tf.Tensor, ...]:
            earlier = tf.gather(ids, tf.maximum(indices - distance, 0), axis=1)
            expected = tf.gather(ids, tf.maximum(self._width + step - distance, 0), axis=1)
            banned = tf.where_v2(tf.equal(earlier, expected[:, None]), banned, PAD_ID)
            return distance + 1, tf.ensure_shape(banned, ids.shape)

        _, banned = tf.while_loop(
            lambda distance, _: distance < self._ngram_size,
            match_earlier_token,
            (1, tf.where_v2(self._ngram_size > 0, ids, PAD_ID)),
        )
        end = tf.where_v2(step < tf.gather(self._min_tokens, prompts), END_ID, PAD_ID)
        return tf.concat(
            [banned, tf.reshape(tf.tile(end[:, None], [1, tokens.shape[1]]), [-1, 1])], 1
        )

    def find_stops(self, prompts: tf.Tensor, tokens: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
        """[prompts, beams]: whether the token at `step` completes a stop string."""
        is_stopped = self._find_stops(self._join(prompts, tokens), self._width + step + 1)
        return tf.reshape(is_stopped, [-1, tokens.shape[1]])
