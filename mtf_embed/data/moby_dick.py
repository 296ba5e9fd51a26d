"""The default corpus: Herman Melville's Moby Dick (1851), which is in the public domain."""

import importlib.resources
import lzma
import re

_HELD_OUT_EVERY = 20


def read_moby_dick(held_out: bool) -> list[tuple[str, str]]:
    """One line for each paragraph. Every twentieth is held out for validation."""
    packed = importlib.resources.files(__package__).joinpath("moby-dick.txt.xz").read_bytes()
    paragraphs = re.split(r"\n\s*\n", lzma.decompress(packed).decode("utf-8-sig"))
    return [
        (f"Moby Dick, paragraph {number}", " ".join(paragraph.split()))
        for number, paragraph in enumerate(paragraphs, start=1)
        if (number % _HELD_OUT_EVERY == 0) == held_out
    ]
