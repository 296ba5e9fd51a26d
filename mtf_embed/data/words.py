"""A vocabulary of words, kept as a text file with one on each line.

An open one spells a word that it lacks as UTF-8 bytes and an end-of-word token, which has the id
that means "unknown" in a closed one.
"""

import collections
import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Self

import regex

from mtf_embed.data.offsets import CHUNK, Span, locate_in_unnormalized
from mtf_embed.data.text_files import InputFiles, iterate_lines, strip_line_ending
from mtf_embed.errors import UsageError
from mtf_embed.files import Path
from mtf_embed.special_tokens import UNKNOWN_ID

# These name the first three ids. The same words in a text get ordinary ids of their own.
RESERVED = ("<pad>", "<eos>", "<unk>")
_RESERVED_IF_OPEN = (*RESERVED[:2], "<eow>")
# No text gives these tokens, since their brackets would be split off.
BYTE_TOKENS = [f"<0x{value:02X}>" for value in range(256)]
_BYTE_VALUES = {token: value for value, token in enumerate(BYTE_TOKENS)}

# A punctuation mark has this on each side where it touches its neighbor: "_," and "(_".
# It counts as a letter, so no word can be mistaken for such a token.
_JOINER = "_"
_PIECE = regex.compile(r"(\w+)|(\W)")
_PUNCTUATION_TOKEN = regex.compile(r"(_?)(\W)(_?)")
_CACHED_CHUNKS, _MAX_CACHED_LENGTH = 2**19, 256
# A long text is split into words a segment at a time, which bounds the memory that they take.
_SEGMENT = re.compile(r".{1,65536}\S*", re.DOTALL)


def _split_punctuation(chunk: str) -> list[str]:
    if chunk.isalnum():
        return [chunk]
    pieces = _PIECE.findall(chunk)
    last = len(pieces) - 1
    return [
        word or _JOINER * (index > 0) + punctuation + _JOINER * (index < last)
        for index, (word, punctuation) in enumerate(pieces)
    ]


def split_at_spaces(text: str) -> list[str]:
    return unicodedata.normalize("NFC", text).split()


def make_word_encoder(
    encode_token: Callable[[str], Iterable[int]], split_punctuation: bool
) -> Callable[[str], list[int]]:
    """Makes a function from text to ids. Each distinct run of non-spaces is encoded once."""

    @functools.lru_cache(_CACHED_CHUNKS)
    def encode_chunk(chunk: str) -> tuple[int, ...]:
        tokens = _split_punctuation(chunk) if split_punctuation else [chunk]
        return tuple(itertools.chain.from_iterable(map(encode_token, tokens)))

    def encode(text: str) -> list[int]:
        ids: list[int] = []
        for segment in _SEGMENT.finditer(text):
            chunks = split_at_spaces(segment[0])
            is_cached = max(map(len, chunks), default=0) <= _MAX_CACHED_LENGTH
            ids += itertools.chain.from_iterable(
                map(encode_chunk if is_cached else encode_chunk.__wrapped__, chunks)
            )
        return ids

    return encode


class WordVocabulary:
    """`words` get the ids after the reserved ones. Those of an open one include `BYTE_TOKENS`."""

    def __init__(
        self, words: Sequence[str], split_punctuation: bool = True, is_open: bool = False
    ) -> None:
        self._tokens = [*(_RESERVED_IF_OPEN if is_open else RESERVED), *words]
        self._ids = dict(zip(words, itertools.count(len(RESERVED))))
        self._splits_punctuation, self.is_open = split_punctuation, is_open
        # A corpus that is already tokenized may have an unknown token, which training has seen.
        own_unknown_id = UNKNOWN_ID if split_punctuation else self._ids.get(RESERVED[2], UNKNOWN_ID)
        self.unknown_ids: tuple[int, ...] = () if is_open else (UNKNOWN_ID, own_unknown_id)
        self.set_unseen_encoder(lambda word: UNKNOWN_ID)

    @classmethod
    def build(
        cls,
        counts: Mapping[str, int],
        min_count: int,
        max_size: int | None,
        split_punctuation: bool,
        is_open: bool,
    ) -> Self:
        """In order of falling frequency. Ties go by spelling, which reveals nothing of the text."""

        def sort_by_frequency(counts: Mapping[str, int]) -> list[str]:
            return sorted(sorted(counts), key=counts.__getitem__, reverse=True)

        words = sort_by_frequency(counts)
        kept_count = sum(count >= min_count for count in counts.values())
        if max_size:
            kept_count = min(kept_count, max_size - len(RESERVED) - is_open * len(BYTE_TOKENS))
        if not is_open:
            return cls(words[:kept_count], split_punctuation)
        byte_counts = collections.Counter(
            b"".join(x.encode() * counts[x] for x in words[kept_count:])
        )
        kept = {word: counts[word] for word in words[:kept_count]}
        kept |= {token: byte_counts[value] for token, value in _BYTE_VALUES.items()}
        return cls(sort_by_frequency(kept), is_open=True)

    @classmethod
    def read(cls, path: Path, split_punctuation: bool = True) -> Self:
        """Reads what `serialize` wrote, a word list, or fairseq's words with counts."""
        streams = InputFiles(path).iterate_streams()
        lines = [x for stream in streams for x in iterate_lines(stream, "utf-8") if x[1].strip()]
        header = tuple(line.strip() for _, line in lines[: len(RESERVED)])
        is_saved, is_open = header in (RESERVED, _RESERVED_IF_OPEN), header == _RESERVED_IF_OPEN
        if not lines:
            raise UsageError(f"{path} is empty.")
        words: dict[str, None] = {}
        for location, line in lines[len(RESERVED) * is_saved :]:
            # A saved word stays exactly as it is, even if it starts with U+FEFF.
            word, *rest = (
                line.split() if is_saved else split_at_spaces(strip_line_ending(line))
            ) or [""]
            if (
                word in words
                or (rest and not rest[0].isdecimal())
                or rest[1:] not in ([], ["#fairseq:overwrite"])
            ):
                raise UsageError(
                    f"{location}: a vocabulary has one word on each line, each once, and "
                    "optionally its count."
                )
            words[word] = None
        words.pop("", None)
        if is_open and not (split_punctuation and words.keys() >= _BYTE_VALUES.keys()):
            raise UsageError(
                f'{path} is an open vocabulary: it needs its 256 bytes, and vocabulary = "words".'
            )
        return cls(list(words), split_punctuation, is_open)

    def set_unseen_encoder(self, get_unseen_id: Callable[[str], int]) -> None:
        """Its result replaces the unknown id or the end-of-word token."""
        self._get_unseen_id = get_unseen_id
        self._encode = make_word_encoder(self.encode_token, self._splits_punctuation)

    def __len__(self) -> int:
        return len(self._tokens)

    def encode_token(self, token: str) -> list[int]:
        if token in self._ids:
            return [self._ids[token]]
        punctuation = self._match_punctuation(token)
        unseen_id = self._get_unseen_id(punctuation[2] if punctuation else token)
        if self.is_open:
            return [*(self._ids[BYTE_TOKENS[value]] for value in token.encode()), unseen_id]
        # A known mark with other spacing says more than <unk> does.
        spellings = (
            itertools.product(("", _JOINER), punctuation[2], ("", _JOINER)) if punctuation else ()
        )
        known = [self._ids[s] for s in map("".join, spellings) if s in self._ids]
        return [min(known, default=self.unknown_ids[1] if unseen_id == UNKNOWN_ID else unseen_id)]

    def list_spellings(self) -> list[str]:
        """The words after the reserved ones, without the marks of how punctuation is spaced."""
        return list(map(self.get_token_text, range(len(RESERVED), len(self))))

    def list_byte_ids(self) -> list[int]:
        return [self._ids[token] for token in BYTE_TOKENS] if self.is_open else []

    def _match_punctuation(self, token: str) -> regex.Match[str] | None:
        return _PUNCTUATION_TOKEN.fullmatch(token) if self._splits_punctuation else None

    def encode(self, text: str) -> list[int]:
        return self._encode(text)

    def locate_tokens(self, text: str) -> Iterable[Span]:
        """The span of each id of `encode`. A spelled character belongs to its last byte."""
        return locate_in_unnormalized(text, self._locate_in_normalized)

    def _locate_in_normalized(self, text: str) -> Iterator[Span]:
        for match in CHUNK.finditer(text):
            chunk = match[0]
            if chunk.isalnum() and chunk in self._ids:
                yield match.span()
            else:
                yield from self._locate_in_chunk(chunk, match.start())

    def _locate_in_chunk(self, chunk: str, start: int) -> Iterator[Span]:
        for token in _split_punctuation(chunk) if self._splits_punctuation else [chunk]:
            punctuation = self._match_punctuation(token)
            stop = start + (1 if punctuation else len(token))
            if self.is_open and token not in self._ids:
                joiner_count = len(punctuation[1]) if punctuation else 0
                for index, character in enumerate(token, start - joiner_count):
                    first, last = (min(max(x, start), stop) for x in (index, index + 1))
                    yield from [(first, first)] * (len(character.encode()) - 1)
                    yield first, last
                start = stop
            yield start, stop
            start = stop

    def list_tokens(self) -> list[str]:
        """Each id's name in the vocabulary's file."""
        return self._tokens

    def get_token_text(self, id_: int) -> str:
        token = self._tokens[id_]
        return punctuation[2] if (punctuation := self._match_punctuation(token)) else token

    def _join_bytes(self, ids: Iterable[int]) -> Iterator[str]:
        """The tokens, with each run of bytes as the one that it spells."""
        # An id past the vocabulary stands for a word that only frozen vectors have.
        tokens = (self._tokens[id_ if id_ < len(self) else UNKNOWN_ID] for id_ in ids)
        for is_byte, run in itertools.groupby(tokens, lambda x: self.is_open and x in _BYTE_VALUES):
            if is_byte:
                yield bytes(map(_BYTE_VALUES.__getitem__, run)).decode(errors="replace")
            else:
                yield from (x for x in run if not (self.is_open and x == _RESERVED_IF_OPEN[2]))

    def decode(self, ids: Iterable[int]) -> str:
        parts, is_joined = [], True
        for token in self._join_bytes(ids):
            punctuation = self._match_punctuation(token)
            before, text, after = punctuation.groups() if punctuation else ("", token, "")
            parts.append(text if is_joined or before else f" {text}")
            is_joined = bool(after)
        return "".join(parts)

    def serialize(self) -> bytes:
        return "".join(f"{token}\n" for token in self._tokens).encode()
