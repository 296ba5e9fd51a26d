"""The kinds of vocabulary, and their files."""

import hashlib

from mtf_embed.config.schema import Config
from mtf_embed.data.images import PixelVocabulary
from mtf_embed.data.pieces import PieceVocabulary
from mtf_embed.data.tokenizer_json import TokenizerVocabulary
from mtf_embed.data.words import WordVocabulary
from mtf_embed.errors import UsageError
from mtf_embed.files import Path

TextVocabulary = WordVocabulary | PieceVocabulary | TokenizerVocabulary
Vocabulary = TextVocabulary | PixelVocabulary

FILE_NAMES = {
    "words": "vocabulary.txt",
    "whitespace": "vocabulary.txt",
    "sentencepiece": "vocabulary.model",
    "tokenizers": "tokenizer.json",
}
# A smaller vocabulary would be little but its 256 bytes.
MIN_OPEN_SIZE = 512


def read_vocabulary(path: Path, config: Config) -> TextVocabulary:
    if config.vocabulary == "sentencepiece":
        return PieceVocabulary.read(path)
    if config.vocabulary == "tokenizers":
        return TokenizerVocabulary.read(path)
    return WordVocabulary.read(path, config.vocabulary == "words")


def compute_vocabulary_checksum(vocabulary: Vocabulary) -> str:
    return hashlib.sha256(vocabulary.serialize()).hexdigest()


def choose_byte_fallback(config: Config) -> bool:
    """Whether a vocabulary that is built from the corpus is to be open."""
    size = config.vocabulary_size or config.token_count or MIN_OPEN_SIZE
    is_possible = config.vocabulary != "whitespace" and size >= MIN_OPEN_SIZE
    if config.byte_fallback and not is_possible:
        raise UsageError(
            f'byte_fallback needs a vocabulary of "words" or "sentencepiece" with at least '
            f"{MIN_OPEN_SIZE} ids."
        )
    return is_possible and config.byte_fallback is not False
