"""Images as ids: each pixel value in raster order, with its channels side by side."""

import io
import zipfile
from collections.abc import Iterator, Sequence

import numpy as np

from mtf_embed import files
from mtf_embed.config.schema import Config
from mtf_embed.data.example import Example, get_feature
from mtf_embed.data.text_files import InputFiles
from mtf_embed.errors import UsageError
from mtf_embed.special_tokens import FIRST_ORDINARY_ID

_LEVELS = 256


class PixelVocabulary:
    is_open, unknown_ids = False, ()

    def __len__(self) -> int:
        return FIRST_ORDINARY_ID + _LEVELS

    def serialize(self) -> bytes:
        return f"{_LEVELS} pixel values\n".encode()


def read_images(inputs: InputFiles, has_labels: bool) -> Iterator[Example]:
    """From .npy files of images, or .npz files with the arrays "images" and "labels"."""
    for path in inputs.paths:
        try:
            source = io.BytesIO(files.read_bytes(path)) if files.is_url(path) else path
            arrays = np.load(source, None if files.is_url(path) else "r")
            arrays = {"images": arrays} if isinstance(arrays, np.ndarray) else dict(arrays)
        except (EOFError, OSError, ValueError, zipfile.BadZipFile) as error:
            raise UsageError(f"{path} is not a .npy or .npz file of numbers.") from error
        columns = [
            get_feature(path, arrays, name) for name in ["images", "labels"][: 1 + has_labels]
        ]
        if len({column.shape[:1] for column in columns}) > 1 or not columns[0].ndim:
            raise UsageError(f"{path} needs a row of images, and as many labels if it has any.")
        for number, fields in enumerate(zip(*columns, strict=True), start=1):
            yield Example(f"{path}, image {number}", fields)


def encode_pixels(
    location: str, image: np.ndarray, config: Config, is_complete: bool = True
) -> np.ndarray:
    """The ids of an image or, without `is_complete`, of its top rows."""
    assert config.image_shape
    height, *row_shape = config.image_shape
    image = np.asarray(image)
    shape = [*image.shape, 1] if image.ndim == 2 else list(image.shape)
    if shape[1:] != row_shape or (shape[0] != height if is_complete else shape[0] >= height):
        raise UsageError(f"{location} has shape {shape}, but image_shape is {config.image_shape}.")
    if image.dtype.kind not in "iu" or np.any((image < 0) | (image >= _LEVELS)):
        raise UsageError(
            f"{location}: pixels must be integers from 0 to 255; these are {image.dtype}."
        )
    return image.ravel().astype(np.int32) + FIRST_ORDINARY_ID


def parse_label(location: str, label: object, config: Config) -> int:
    label = np.asarray(label)
    if (
        label.size != 1
        or label.dtype.kind not in "iu"
        or not 0 <= label.item() < config.num_classes
    ):
        raise UsageError(
            f"{location} has the class {label}, but num_classes is {config.num_classes}."
        )
    return label.item()


def encode_image_record(example: Example, config: Config) -> np.ndarray:
    """The pixels' ids, then the class as an id past the vocabulary."""
    image, *labels = example.fields
    label = parse_label(example.location, labels[0], config) if labels else 0
    return np.append(encode_pixels(example.location, image, config), len(PixelVocabulary()) + label)


def decode_pixels(ids: Sequence[int], config: Config) -> np.ndarray:
    assert config.image_shape
    return (np.array(ids) - FIRST_ORDINARY_ID).astype(np.uint8).reshape(config.image_shape)
