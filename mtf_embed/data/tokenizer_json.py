"""A vocabulary in the `tokenizer.json` format of Hugging Face's tokenizers."""

import json
from collections.abc import Iterable, Iterator
from typing import Self

from mtf_embed import files
from mtf_embed.data.offsets import Span, strip_span
from mtf_embed.data.words import BYTE_TOKENS, RESERVED
from mtf_embed.errors import UsageError, get_first_line
from mtf_embed.files import Path
from mtf_embed.special_tokens import END_ID, FIRST_ORDINARY_ID, UNKNOWN_ID

_T5_RESERVED = ["<pad>", "</s>", "<unk>"]
_UNUSED = "\0unused "  # No text has a NUL.


class TokenizerVocabulary:
    """T5's ids stay. Those of any other tokenizer come after our three reserved ones."""

    def __init__(self, content: bytes) -> None:
        import tokenizers

        self._content, self._tokenizer = content, tokenizers.Tokenizer.from_buffer(content)
        tokenizer = self._tokenizer
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.has_t5_ids = list(map(tokenizer.id_to_token, range(FIRST_ORDINARY_ID))) == _T5_RESERVED
        self._offset = 0 if self.has_t5_ids else FIRST_ORDINARY_ID
        self._size = max(tokenizer.get_vocab().values()) + 1 + self._offset
        added = tokenizer.get_added_tokens_decoder().items()
        self._unused_ids = {id_ for id_, token in added if token.content.startswith(_UNUSED)}
        model = json.loads(content)["model"]
        unknown = (
            tokenizer.token_to_id(model["unk_token"])
            if model.get("unk_token")
            else model.get("unk_id")
        )
        self.unknown_ids = (UNKNOWN_ID, UNKNOWN_ID if unknown is None else unknown + self._offset)
        self.is_open = unknown is None or bool(model.get("byte_fallback"))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls(files.read_bytes(path))
        except (OSError, ValueError) as error:
            raise UsageError(
                f"Can't read {path} as a tokenizer.json: {get_first_line(error)}"
            ) from error

    def resize(self, size: int) -> "TokenizerVocabulary":
        """A T5's tables may have rows that no token has, or lack rows for the last tokens."""
        content = json.loads(self._content)
        del content["model"]["vocab"][size:]
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        content["added_tokens"] = [x for x in content["added_tokens"] if x["id"] < size] + [
            {"id": id_, "content": f"{_UNUSED}{id_}", "special": True, **flags}
            for id_ in range(len(self), size)
        ]
        content["post_processor"] = None
        return TokenizerVocabulary(json.dumps(content, ensure_ascii=False).encode())

    def __len__(self) -> int:
        return self._size

    def encode(self, text: str) -> list[int]:
        ids = [x + self._offset for x in self._tokenizer.encode(text, add_special_tokens=False).ids]
        return [x for id_ in ids for x in ([id_] if id_ > END_ID else self._spell_reserved(id_))]

    def locate_tokens(self, text: str) -> Iterator[Span]:
        """The span of each id of `encode`."""
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        for id_, span in zip(encoding.ids, encoding.offsets, strict=True):
            start, stop = strip_span(text, span)
            if id_ + self._offset > END_ID:
                yield start, stop
            else:
                yield from ((i, i + 1) for i in range(start, start + len(_T5_RESERVED[id_])))

    def list_tokens(self) -> list[str]:
        names = (self._tokenizer.id_to_token(id_) or "" for id_ in range(self._size - self._offset))
        return [*RESERVED[: self._offset], *("" if x.startswith(_UNUSED) else x for x in names)]

    def get_token_text(self, id_: int) -> str:
        """What the token adds after another: with a space if it starts a word."""
        if id_ < FIRST_ORDINARY_ID:
            return RESERVED[id_]
        return self.decode([id_, id_])[len(self.decode([id_])) :]

    def list_byte_ids(self) -> list[int]:
        ids = map(self._tokenizer.token_to_id, BYTE_TOKENS)
        return [id_ + self._offset for id_ in ids if id_ is not None]

    def serialize_for_t5(self) -> bytes:
        """Undoes `resize`: no unused tokens, and an end token after each text."""
        import tokenizers

        content = json.loads(self._content)
        content["added_tokens"] = [
            x for x in content["added_tokens"] if x["id"] not in self._unused_ids
        ]
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(content))
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "$A </s>", "$A </s> $B </s>", [("</s>", END_ID)]
        )
        return tokenizer.to_str().encode()

    def _spell_reserved(self, id_: int) -> list[int]:
        """In a text, "</s>" is four characters, and does not end the example."""
        return [self._tokenizer.token_to_id(x) or UNKNOWN_ID for x in _T5_RESERVED[id_]]

    def decode(self, ids: Iterable[int]) -> str:
        own = (id_ - self._offset for id_ in ids if id_ > END_ID)
        kept = [id_ for id_ in own if id_ >= 0 and id_ not in self._unused_ids]
        return self._tokenizer.decode(kept, skip_special_tokens=False)

    def serialize(self) -> bytes:
        return self._content
