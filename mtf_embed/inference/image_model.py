"""A trained image model, which samples and completes images."""

import io
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image

from mtf_embed import files
from mtf_embed.data import images
from mtf_embed.data.rows import add_label
from mtf_embed.data.text_files import InputFiles, Paths
from mtf_embed.errors import UsageError
from mtf_embed.files import Path
from mtf_embed.inference.loaded_model import LoadedModel
from mtf_embed.special_tokens import END_ID

_PNG_SIGNATURE = b"\x89PNG"
_MAX_IMAGES = 2**16


class ImageModel(LoadedModel):
    def draw(
        self,
        count: int | None = None,
        labels: Sequence[int] | None = None,
        tops: Sequence[np.ndarray] | None = None,
        **sampling: Any,
    ) -> np.ndarray:
        """Uint8 images, [count, height, width, channels], that start with the rows in `tops`.

        Without `labels`, the classes take turns. `sampling` is `temperature`, `top_k`, `top_p`
        and `seed`.
        """
        config = self.config
        lengths = [len(x) for x in (labels, tops) if x is not None]
        count = max(lengths, default=0) if count is None else count
        if set(lengths) - {count} or not 0 < count <= _MAX_IMAGES:
            raise UsageError(
                f"count is {count}, but must be from 1 to {_MAX_IMAGES} and equal the "
                f"lengths of labels and tops, {lengths}."
            )
        prompts: list[list[int]] = [[] for _ in range(count)]
        for index, top in enumerate(() if tops is None else tops):
            prompts[index] = images.encode_pixels(f"Image {index + 1}", top, config, False).tolist()
        rows = [self._converter.convert_prompt([*ids, END_ID]) for ids in prompts]
        if labels is not None or config.num_classes:
            classes = itertools.cycle(range(config.num_classes) if labels is None else labels)
            rows = [
                add_label(row, images.parse_label("An image", next(classes), config))
                for row in rows
            ]
        generator = self.create_generator(**sampling)
        generator.run(generations := generator.start(rows))
        outputs = [generation.new_ids for generation in generations]
        return np.stack(
            [images.decode_pixels(a + b, config) for a, b in zip(prompts, outputs, strict=True)]
        )

    def write_grid(
        self,
        output_file: Path,
        input_file: Paths | None = None,
        count: int = 40,
        keep_rows: int | None = None,
        **sampling: Any,
    ) -> str:
        """Writes a PNG of new images, or of the file's first ones, redrawn below `keep_rows`."""
        config, conditions = self.config, {}
        assert config.image_shape
        if config.image_shape[2] > 4:
            raise UsageError(
                f"image_shape has {config.image_shape[2]} channels, but a PNG has at most 4."
            )
        if files.exists(output_file) and not files.read_bytes(output_file).startswith(
            _PNG_SIGNATURE
        ):
            raise UsageError(f"{output_file} exists and is not a PNG. Choose another output_file.")
        if input_file is not None:
            keep_rows = config.image_shape[0] // 2 if keep_rows is None else keep_rows
            if not 0 <= keep_rows < config.image_shape[0]:
                raise UsageError(
                    f"keep_rows must be from 0 to {config.image_shape[0] - 1}, not {keep_rows}."
                )
            examples = images.read_images(InputFiles(input_file), bool(config.num_classes))
            fields = [x.fields for x in itertools.islice(examples, max(count, 0))]
            count, conditions["tops"] = len(fields), [image[:keep_rows] for image, *_ in fields]
            if config.num_classes:
                conditions["labels"] = [label for _, label in fields]
        elif keep_rows is not None:
            raise UsageError("keep_rows needs an input_file of images to complete.")
        samples = self.draw(count, **conditions, **sampling)
        columns = config.num_classes if 4 <= config.num_classes <= 16 else math.isqrt(count - 1) + 1
        grid, png = _tile_images(samples, min(columns, count)), io.BytesIO()
        PIL.Image.fromarray(grid[..., 0] if grid.shape[2] == 1 else grid).save(png, "PNG")
        files.write_bytes(output_file, png.getvalue())
        return str(output_file)


def _tile_images(samples: np.ndarray, columns: int) -> np.ndarray:
    framed = np.pad(
        samples, [(0, -len(samples) % columns), (1, 1), (1, 1), (0, 0)], constant_values=128
    )
    return np.vstack([np.hstack(row) for row in framed.reshape(-1, columns, *framed.shape[1:])])
