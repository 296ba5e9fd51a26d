"""A feature converter for each task: from files to examples, to ids, to the model's features."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mtf_embed.config.schema import Config, Task
from mtf_embed.data import corpus, images, readers
from mtf_embed.data.example import Example, make_text_example
from mtf_embed.data.rows import FeatureArrays, ImageRows, PackedRows, Rows, WindowRows
from mtf_embed.data.text_files import InputFiles
from mtf_embed.data.vocabulary import Vocabulary, read_vocabulary
from mtf_embed.errors import UsageError
from mtf_embed.files import Path
from mtf_embed.special_tokens import END_ID, FIRST_ORDINARY_ID, PAD_ID


class ArrayOps(NamedTuple):
    """Operations along the last axis: NumPy's on one example, or an export's on a padded batch."""

    concatenate: Callable[..., Any] = np.concatenate
    join: Callable[..., Any] = np.concatenate  # Also removes the padding between the parts.
    cumsum: Callable[..., Any] = functools.partial(np.cumsum, dtype=np.int32)
    sign: Callable[..., Any] = np.sign
    convert: Callable[..., Any] = functools.partial(np.asarray, dtype=np.int32)


NUMPY_OPS = ArrayOps()


def _describe_sequence(inputs: Any, ids: Any, segment: int, ops: ArrayOps) -> FeatureArrays:
    is_valid = ops.sign(ids)
    positions = (ops.cumsum(is_valid) - 1) * is_valid
    return {"inputs": inputs * is_valid, "positions": positions, "segments": is_valid * segment}


class TextConverter:
    """Lines of text. The other tasks override what differs."""

    first_output_id = END_ID  # Decoding chooses no id below it.
    default_temperature = 1.0
    supports_windows = True  # Whether an example may be longer than `sequence_length`.
    record_batch_size = 256  # For reading a TensorFlow data set.

    def __init__(self, config: Config) -> None:
        self._config = config
        # In a stream, the decoder starts as if a line had just ended.
        self.start_id = END_ID if config.is_stream else PAD_ID

    @property
    def is_packed(self) -> bool:
        """Whether a row may have several examples."""
        return not self._config.is_stream

    @property
    def field_names(self) -> list[str]:
        """Those of an example, in a data set, a table or JSON."""
        return [self._config.text_feature]

    @property
    def feature_names(self) -> list[str]:
        return ["targets", "inputs", "positions", "segments"]

    def resolve_stride(self, stride: int | None, default: int) -> int | None:
        """None where there are no windows."""
        length = self._config.sequence_length
        if stride is not None and not self.supports_windows:
            raise UsageError(f"stride is {stride}, but applies only to a language model of text.")
        if stride is not None and not 1 <= stride <= length:
            raise UsageError(f"stride must be from 1 to sequence_length, {length}, not {stride}.")
        return (stride or default) if self.supports_windows else None

    def read_files(self, inputs: InputFiles) -> Iterable[Example]:
        return readers.read_examples(inputs, self.field_names, self._config.keep_blank_lines)

    def parse_record(self, location: str, fields: Sequence[Any]) -> Example:
        names = self.field_names
        return make_text_example(location, dict(zip(names, fields, strict=True)), names)

    def read_vocabulary(self, path: Path) -> Vocabulary:
        return read_vocabulary(path, self._config)

    def tokenize(self, read: Callable[[], Iterable[Example]], path: Path) -> Vocabulary:
        """Builds the vocabulary, and writes the corpus's ids to `path`."""
        return corpus.tokenize(read, self._config, path)

    def write_ids(
        self, examples: Iterable[Example], vocabulary: Any, path: Path, has_windows: bool = False
    ) -> int:
        """Returns the UTF-8 size of the text that the model predicts, with its line feeds."""
        may_be_long = has_windows and self.supports_windows and not self._config.skip_long_examples
        must_fit = self.is_packed and not may_be_long
        return corpus.write_ids(examples, vocabulary.encode, self._config, path, must_fit)

    def make_rows(self, ids: np.ndarray, stride: int | None = None) -> Rows:
        """With a `stride`, what is longer than a row is read in windows that far apart."""
        if self.is_packed:
            return PackedRows(
                ids, self._config, len(self.field_names), self.convert_example, stride
            )
        length = self._config.sequence_length
        return WindowRows(ids, self.start_id, length, stride or length)

    def convert_example(
        self, fields: Sequence[Any], segment: int = 1, ops: ArrayOps = NUMPY_OPS
    ) -> FeatureArrays:
        """`fields` are ids, each with its end token. Negative ones are read but not scored."""
        targets = ops.convert(fields[-1])
        ids = abs(targets)
        inputs = ops.concatenate([ids[..., :1] * 0 + self.start_id, ids[..., :-1]])
        return {"targets": targets, **_describe_sequence(inputs, ids, segment, ops)}

    def convert_prompt(self, ids: Any, ops: ArrayOps = NUMPY_OPS) -> FeatureArrays:
        """`ids` end with an end token. The last of the result's "inputs" precedes the output."""
        return self.convert_example([ids], ops=ops)

    def compute_metrics(
        self, loss: float, token_count: int, byte_count: int, unknown_count: int
    ) -> dict[str, float]:
        """What an evaluation reports beside the loss, which is in nats a token."""
        bits_per_byte = loss * token_count / math.log(2) / byte_count
        return {"bits_per_byte": bits_per_byte, "unknown_count": unknown_count}


class Seq2SeqConverter(TextConverter):
    """An input and a target. Without an encoder, the decoder reads both."""

    default_temperature = 0.0
    supports_windows = False

    @property
    def field_names(self) -> list[str]:
        return [self._config.input_feature, self._config.target_feature]

    @property
    def feature_names(self) -> list[str]:
        names = super().feature_names
        return names + [f"encoder_{name}" for name in names[1:] if self._config.encoder_layers]

    def convert_example(
        self, fields: Sequence[Any], segment: int = 1, ops: ArrayOps = NUMPY_OPS
    ) -> FeatureArrays:
        source, target = map(ops.convert, fields)
        if not self._config.encoder_layers:
            return super().convert_example([ops.join([-source, target])], segment, ops)
        encoder = _describe_sequence(source, source, segment, ops)
        decoder = super().convert_example([target], segment, ops)
        return decoder | {f"encoder_{name}": x for name, x in encoder.items()}

    def convert_prompt(self, ids: Any, ops: ArrayOps = NUMPY_OPS) -> FeatureArrays:
        return self.convert_example([ids, ops.convert(ids)[..., :1] * 0 + END_ID], ops=ops)


class ImageConverter(TextConverter):
    """An image's pixels and, with `num_classes`, its label."""

    first_output_id = FIRST_ORDINARY_ID
    supports_windows = False
    record_batch_size = 1  # Images may differ in shape, which is reported for each.

    @property
    def is_packed(self) -> bool:
        return False

    @property
    def field_names(self) -> list[str]:
        config = self._config
        return [config.image_feature, config.label_feature][: 1 + bool(config.num_classes)]

    @property
    def feature_names(self) -> list[str]:
        return super().feature_names + ["labels"] * bool(self._config.num_classes)

    def read_files(self, inputs: InputFiles) -> Iterable[Example]:
        return images.read_images(inputs, bool(self._config.num_classes))

    def parse_record(self, location: str, fields: Sequence[Any]) -> Example:
        return Example(location, tuple(fields))

    def read_vocabulary(self, path: Path) -> Vocabulary:
        return images.PixelVocabulary()

    def tokenize(self, read: Callable[[], Iterable[Example]], path: Path) -> Vocabulary:
        self.write_ids(read(), vocabulary := images.PixelVocabulary(), path)
        return vocabulary

    def write_ids(
        self, examples: Iterable[Example], vocabulary: Any, path: Path, has_windows: bool = False
    ) -> int:
        with open(path, "wb") as file:
            for example in examples:
                file.write(images.encode_image_record(example, self._config).astype(np.int32).data)
        return 0

    def make_rows(self, ids: np.ndarray, stride: int | None = None) -> Rows:
        return ImageRows(ids, self._config.sequence_length, self.convert_example)

    def compute_metrics(
        self, loss: float, token_count: int, byte_count: int, unknown_count: int
    ) -> dict[str, float]:
        return {"bits_per_dimension": loss / math.log(2)}


_CONVERTERS = {Task.TEXT: TextConverter, Task.SEQ2SEQ: Seq2SeqConverter, Task.IMAGE: ImageConverter}


def get_converter(config: Config) -> TextConverter:
    return _CONVERTERS[config.task](config)
