"""A SentencePiece vocabulary."""

import collections
import io
import random
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Self

import sentencepiece
from sentencepiece import sentencepiece_model_pb2, sentencepiece_pb2

from mtf_embed import files
from mtf_embed.data.offsets import CHUNK, Span, locate_in_unnormalized, strip_span
from mtf_embed.data.words import BYTE_TOKENS, RESERVED
from mtf_embed.errors import UsageError
from mtf_embed.files import Path
from mtf_embed.special_tokens import END_ID, PAD_ID, UNKNOWN_ID

DEFAULT_SIZE = 8000
_TRAINING_LINES = 1_000_000
_SENTINELS, _BYTES = 100, 256
# The trainer's likelihood underflows on a long run without spaces.
_LONG_RUN = re.compile(r"\S{512}")


class PieceVocabulary:
    """Our padding, end and unknown ids come first, wherever the model has them, if at all."""

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        reserved = [processor.pad_id(), processor.eos_id(), processor.unk_id()]
        self._pieces = reserved + [i for i in range(len(processor)) if i not in reserved]
        self._ids = {piece: id_ for id_, piece in enumerate(self._pieces)}
        self.is_open = processor.is_byte(processor.piece_to_id("<0x00>"))
        self.unknown_ids = UNKNOWN_ID, UNKNOWN_ID

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls(files.read_bytes(path))
        except (OSError, RuntimeError) as error:
            raise UsageError(f"Can't read {path} as a SentencePiece model: {error}") from error

    @classmethod
    def train(cls, texts: Iterable[str], size: int | None, byte_fallback: bool = False) -> Self:
        """A unigram model of at most `size` pieces, from an even sample of `texts`."""
        sample: list[str] = []
        generator = random.Random(0)
        for seen, text in enumerate(texts):
            if seen < _TRAINING_LINES:
                sample.append(text)
            elif (slot := generator.randint(0, seen)) < _TRAINING_LINES:
                sample[slot] = text
        model, size = io.BytesIO(), size or DEFAULT_SIZE
        sample = list(map(_normalize_text, sample))
        if byte_fallback:
            sample = _remove_rare_characters(sample, (size - _BYTES) // 2)
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=(_LONG_RUN.sub(r"\g<0> ", text) for text in sample),
                model_writer=model,
                vocab_size=size,
                byte_fallback=byte_fallback,
                hard_vocab_limit=False,
                character_coverage=1.0,
                normalization_rule_name="identity",
                max_sentence_length=2**30,
                pad_id=PAD_ID,
                eos_id=END_ID,
                unk_id=UNKNOWN_ID,
                bos_id=-1,
                # The trainer skips these names in the text, where a space never matches.
                pad_piece="<pad id>",
                eos_piece="<eos id>",
                unk_piece="<unk id>",
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            raise UsageError(
                f"Can't train SentencePiece at this vocabulary_size: {error}"
            ) from error
        return cls(model.getvalue())

    def add_t5_sentinels(self, size: int) -> "PieceVocabulary":
        """With T5's sentinels if they fit, and names for the ids that only pad it to `size`."""
        if self._pieces != list(range(len(self))) or len(self) > size:
            raise UsageError(
                f"Expected a SentencePiece model of at most {size} pieces that starts with "
                "padding, end and unknown."
            )
        model = sentencepiece_model_pb2.ModelProto.FromString(self._model)  # type: ignore[attr-defined]
        if len(model.pieces) + _SENTINELS <= size:
            for number in reversed(range(_SENTINELS)):
                model.pieces.add(piece=f"▁<extra_id_{number}>", type="USER_DEFINED")
        for index in range(len(model.pieces), size):
            model.pieces.add(piece=f"<unused_{index}>", type="CONTROL")
        return PieceVocabulary(model.SerializeToString())

    def __len__(self) -> int:
        return len(self._pieces)

    def encode(self, text: str) -> list[int]:
        return [self._ids[piece] for piece in self._processor.encode(_normalize_text(text))]

    def locate_tokens(self, text: str) -> Iterable[Span]:
        """The span of each id of `encode`."""
        return locate_in_unnormalized(text, self._locate_in_normalized)

    def _locate_in_normalized(self, text: str) -> Iterator[Span]:
        # Each character's index in `text`, after runs of spaces have collapsed into one.
        indices = [i for x in CHUNK.finditer(text) for i in range(x.start(), x.end() + 1)]
        collapsed = _normalize_text(text)
        message = sentencepiece_pb2.SentencePieceText()  # type: ignore[attr-defined]
        message.ParseFromString(self._processor.encode(collapsed, out_type="serialized_proto"))
        by_byte = [
            indices[i] for i, x in enumerate(collapsed + " " * bool(indices)) for _ in x.encode()
        ]
        return (strip_span(text, (by_byte[x.begin], by_byte[x.end])) for x in message.pieces)

    def list_tokens(self) -> list[str]:
        return [*RESERVED, *self._processor.id_to_piece(self._pieces[len(RESERVED) :])]

    def get_token_text(self, id_: int) -> str:
        """With a space before a piece that starts a word."""
        if id_ < len(RESERVED):
            return RESERVED[id_]
        return self._processor.id_to_piece(self._pieces[id_]).replace("▁", " ")

    def list_byte_ids(self) -> list[int]:
        return [self._ids[self._processor.piece_to_id(x)] for x in BYTE_TOKENS if self.is_open]

    def decode(self, ids: Iterable[int]) -> str:
        return self._processor.decode([self._pieces[id_] for id_ in ids if id_ > END_ID])

    def serialize(self) -> bytes:
        return self._model


def _remove_rare_characters(texts: list[str], max_count: int) -> list[str]:
    """They get no piece, so the model is trained on their bytes and learns what those cost."""
    counts = collections.Counter("".join(texts))
    kept = [character for character, count in counts.most_common(max_count) if count > 1]
    if not any(map(str.strip, kept)):
        kept = list(counts)[:max_count]
    spaces = {ord(character): " " for character in counts.keys() - set(kept)}
    return [text.translate(spaces) for text in texts]


def _normalize_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())
