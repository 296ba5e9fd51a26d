"""Stop strings, which the host matches in the decoded text during a decoding step."""

from collections.abc import Sequence

import numpy as np

from mtf_embed.data.offsets import count_common_prefix
from mtf_embed.data.text_files import NOT_TEXT
from mtf_embed.data.vocabulary import TextVocabulary
from mtf_embed.errors import UsageError
from mtf_embed.special_tokens import END_ID
from mtf_embed.steps.signatures import MAX_STOP_BYTES


def encode_stop_strings(strings: Sequence[str]) -> np.ndarray:
    """As a step's input, so that `find_stops` has no state."""
    if not all(isinstance(x, str) and x and not NOT_TEXT.search(x) for x in strings):
        raise UsageError(f"stop_strings must be texts that are not empty, not {strings!r:.80}.")
    encoded = "\0".join(strings).encode()
    if len(encoded) > MAX_STOP_BYTES:
        raise UsageError(
            f"stop_strings have {len(encoded)} bytes, but the limit is {MAX_STOP_BYTES}."
        )
    return np.frombuffer(encoded.ljust(MAX_STOP_BYTES, b"\0"), np.uint8).astype(np.int32)


def find_stops(
    vocabulary: TextVocabulary, ids: np.ndarray, length: np.ndarray, stop_bytes: np.ndarray
) -> np.ndarray:
    """Whether the last of each row's first `length` ids completes one of the stop strings."""
    strings = stop_bytes.astype(np.uint8).tobytes().rstrip(b"\0").decode().split("\0")
    # A byte takes at most one token, an end-of-word token and two joiners.
    start = max(int(length) - 4 * max(len(x.encode()) for x in strings) - 1, 0)

    def is_stopped(row: list[int]) -> bool:
        before, after = (
            vocabulary.decode(x for x in part if x > END_ID) for part in (row[:-1], row)
        )
        new_start = count_common_prefix(before, after)
        return any(x in after[max(new_start + 1 - len(x), 0) :] for x in strings)

    return np.array(list(map(is_stopped, ids[:, start : int(length)].tolist())), bool)
