"""Turns ids into text one at a time."""

from collections.abc import Sequence

from mtf_embed.data.offsets import count_common_prefix
from mtf_embed.data.vocabulary import TextVocabulary
from mtf_embed.special_tokens import END_ID

_MAX_CONTEXT_TOKENS = 8


class Detokenizer:
    """The texts that `push` returns add up to that of all the ids, after the `context`'s."""

    def __init__(
        self, vocabulary: TextVocabulary, byte_ids: frozenset[int], context: Sequence[int] = ()
    ) -> None:
        self._vocabulary, self._byte_ids = vocabulary, byte_ids
        self._context: list[int] = []
        self._pending: list[int] = []
        for id_ in context[-_MAX_CONTEXT_TOKENS:]:
            self._context = [] if id_ == END_ID else [*self._context, id_]

    def push(self, id_: int, is_last: bool = False) -> str:
        """Bytes are held back until their run ends, and an end token is a line feed."""
        if id_ != END_ID:
            self._pending.append(id_)
            if id_ in self._byte_ids and not is_last:
                return ""
        ids = self._context + self._pending
        before, after = self._vocabulary.decode(self._context), self._vocabulary.decode(ids)
        if id_ != END_ID and after.endswith("\ufffd") and not is_last and len(self._pending) < 4:
            return ""  # Byte-level pieces may end inside a character.
        self._context, self._pending = [] if id_ == END_ID else ids[-_MAX_CONTEXT_TOKENS:], []
        return after[count_common_prefix(before, after) :] + "\n" * (id_ == END_ID)
