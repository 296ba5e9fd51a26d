"""Writes a model's input embeddings in word2vec's binary format."""

import os

from mtf_embed.errors import UsageError
from mtf_embed.inference.loaded_model import LoadedModel
from mtf_embed.inference.text_model import TextModel
from mtf_embed.special_tokens import FIRST_ORDINARY_ID

_BLOCK_WORDS = 2**14


def write_word2vec(model: LoadedModel, directory: str) -> None:
    """Every token but the reserved ones, the bytes, and those with spaces, in order of id."""
    if not isinstance(model, TextModel):
        raise UsageError("export_format word2vec needs a model of text, not of images.")
    tokens, byte_ids = model.vocabulary.list_tokens(), set(model.vocabulary.list_byte_ids())
    ids = [
        x
        for x in range(FIRST_ORDINARY_ID, len(tokens))
        if x not in byte_ids and tokens[x].split() == [tokens[x]]
    ]
    os.makedirs(directory)
    with open(os.path.join(directory, "vectors.bin"), "wb") as file:
        file.write(f"{len(ids)} {model.config.d_model}\n".encode())
        for start in range(0, len(ids), _BLOCK_WORDS):
            block = ids[start : start + _BLOCK_WORDS]
            for id_, vector in zip(block, model.embed_ids(block).astype("<f4"), strict=True):
                file.write(b"%b %b\n" % (tokens[id_].encode(), vector.tobytes()))
