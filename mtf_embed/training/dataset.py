"""From examples to what training needs: a vocabulary, clusters, and rows of ids.

Nothing here writes to a model directory, so every host can do it for itself.
"""

import dataclasses
import hashlib
import logging
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from mtf_embed.config import clusters, gin_loader
from mtf_embed.config.gin_loader import Settings
from mtf_embed.config.schema import Config, Task
from mtf_embed.data import corpus, token_cache
from mtf_embed.data.converters import get_converter
from mtf_embed.data.held_out import HeldOut, load_held_out
from mtf_embed.data.pretrained import Pretrained, attach_vectors
from mtf_embed.data.rows import Rows
from mtf_embed.data.sources import (
    Source,
    open_dataset_source,
    open_file_source,
    open_moby_dick_source,
)
from mtf_embed.data.text_files import Paths
from mtf_embed.data.vocabulary import Vocabulary
from mtf_embed.errors import UsageError
from mtf_embed.files import Path
from mtf_embed.runtime.devices import choose_platform
from mtf_embed.storage import checkpoints
from mtf_embed.storage.model_directory import ModelDirectory
from mtf_embed.training.schedule import apply_fine_tuning_defaults, resolve_steps

# They describe the corpus of the model that is fine-tuned, not the new one.
_DATA_SETTINGS = [
    *(
        "dataset",
        "dataset_dir",
        "train_split",
        "valid_split",
        "skip_long_examples",
        "keep_blank_lines",
    ),
    *("text_feature", "input_feature", "target_feature", "image_feature", "label_feature"),
]

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class TrainingData:
    settings: Settings  # With what the data decides filled in.
    vocabulary: Vocabulary
    rows: Rows
    digest: str
    counts: np.ndarray  # Of each id.
    pretrained: Pretrained | None = None
    validation: HeldOut | None = None
    tokens_read: int = 0  # By the run so far.
    init_checkpoint: str = "latest"

    @property
    def unigram_perplexity(self) -> float | None:
        """On the validation data, with add-one smoothing."""
        if not (self.validation and self.settings.config.is_stream):
            return None
        log_probs, held_out = (
            np.log((self.counts + 1) / (self.counts + 1).sum()),
            self.validation.counts,
        )
        return float(np.exp(-held_out @ log_probs / held_out.sum()))

    @property
    def find_vectors(self) -> Callable[[np.ndarray], np.ndarray] | None:
        return self.pretrained.look_up_vectors if self.pretrained else None


class RunRequest:
    """What `train`, `plan` and `compile` are asked for: data, settings and a starting point."""

    def __init__(
        self,
        model_dir: Path | None,
        train_file: Paths | None,
        valid_file: Paths | None = None,
        *,
        encoding: str = "utf-8",
        input_format: str | None = None,
        init_from: Path | None = None,
        init_checkpoint: str = "latest",
        tpu: str | None = None,
        gin_file: gin_loader.Names = (),
        gin_param: gin_loader.Names = (),
        **values: Any,
    ) -> None:
        self.train_file, self.valid_file = train_file, valid_file
        self.encoding, self.input_format = encoding, input_format
        directory, parent = (
            None if x is None else ModelDirectory(x) for x in (model_dir, init_from)
        )
        self.is_resumed = bool(directory and directory.has_model)
        # The model whose settings, vocabulary and weights the run continues from, if any.
        self.origin = directory if self.is_resumed else parent
        self.parent_digest = (
            hashlib.sha256(parent.path.rstrip("/").encode()).hexdigest() if parent else None
        )
        saved = self.origin.read_settings() if self.origin else ""
        if init_checkpoint != "latest" and not parent:
            raise UsageError(f"init_checkpoint is {init_checkpoint!r}, but there is no init_from.")
        self._init_checkpoint = "latest" if self.is_resumed else init_checkpoint
        if self.origin:
            self.origin.get_checkpoint_directory(self._init_checkpoint)
        if directory and parent and self.is_resumed:
            # Format 1 has no record of it.
            if directory.read_manifest().get("origin", self.parent_digest) != self.parent_digest:
                raise UsageError(
                    f"{directory.path} was not started from init_from {init_from}. Leave that "
                    "out to resume, or choose a new model_dir."
                )
        elif parent and self.train_file is not None:
            saved += "".join(f"\n{name} = {getattr(Config(), name)!r}" for name in _DATA_SETTINGS)
        self.settings = gin_loader.load_settings(saved, gin_file, gin_param, inherit=True, **values)
        if parent and not self.is_resumed:
            self.settings = apply_fine_tuning_defaults(self.settings)
        self.platform = choose_platform(self.settings.config, tpu)

    def _open_source(self, paths: Paths | None, split: str | None) -> Source | None:
        """Files if any are named, or else that split of the data set if there is one."""
        config = self.settings.config
        if paths is not None:
            return open_file_source(paths, self.encoding, self.input_format, config)
        return open_dataset_source(config, split) if config.dataset and split else None

    def resolve_settings(self) -> tuple[Settings, np.ndarray | None]:
        """The settings as training would complete them and, if that reads a corpus, its counts."""
        config = self.settings.config
        if (
            config.clusters
            and self.train_file is None
            and (config.vectors_size or not config.vectors_file)
        ):
            return self.settings, None
        data = self._load_corpus(self._open_source(self.train_file, config.train_split))
        return data.settings, data.counts

    def load_data(self) -> TrainingData:
        config = self.settings.config
        source = self._open_source(self.train_file, config.train_split)
        held_out = self._open_source(self.valid_file, config.valid_split)
        data = self._load_corpus(source)
        if not held_out and config.is_stream and data.digest == open_moby_dick_source(False).digest:
            held_out = open_moby_dick_source(held_out=True)
        data.validation = load_held_out(held_out, data.vocabulary, config) if held_out else None
        if config.early_stopping_validations and not held_out:
            raise UsageError("early_stopping_validations needs a valid_file or a valid_split.")
        step, data.init_checkpoint = 0, self._init_checkpoint
        if self.origin and self.is_resumed:
            metadata = checkpoints.read_metadata(self.origin.checkpoints)
            step, data.tokens_read = (int(metadata.get(x, 0)) for x in ("step", "tokens_read"))
        data.settings = resolve_steps(data.settings, len(data.rows), step, data.tokens_read)
        return data

    def _load_corpus(self, source: Source | None) -> TrainingData:
        config, origin = self.settings.config, self.origin
        manifest = origin.read_manifest() if origin else {}
        vocabulary = origin.read_vocabulary(config) if origin else None
        digest, ids = manifest.get("corpus") if self.is_resumed else None, None
        if source is None and origin and vocabulary and digest:
            ids = token_cache.find_ids(digest, vocabulary, config)
            if ids is None and os.path.exists(origin.format_1_ids):
                ids = corpus.open_ids(origin.format_1_ids)
        if ids is None:
            source = source or self._get_default_source(digest)
            if origin and digest and digest != source.digest:
                raise UsageError(
                    f"{source.name} is not the corpus that {origin.path} was training on. To "
                    "fine-tune on it, give that directory as init_from, with a new model_dir."
                )
            vocabulary, ids = token_cache.tokenize_corpus(source, vocabulary, config)
            digest = source.digest
        assert vocabulary and digest
        pretrained = None
        if config.has_frozen_vectors or not origin:
            pretrained = attach_vectors(config, vocabulary, manifest.get("vectors"))
        counts = corpus.count_ids(ids, len(vocabulary))
        settings = _complete_settings(self.settings, counts, pretrained, self.platform)
        if config.byte_fallback not in (None, vocabulary.is_open) and not origin:
            raise UsageError(
                f"byte_fallback is {config.byte_fallback}, but vocabulary_file is used as it is."
            )
        if config.byte_fallback is None:
            settings = settings.with_values(byte_fallback=vocabulary.is_open)
        return TrainingData(
            settings, vocabulary, get_converter(config).make_rows(ids), digest, counts, pretrained
        )

    def _get_default_source(self, digest: str | None) -> Source:
        source, is_stream = (
            open_moby_dick_source(held_out=False),
            self.settings.config.is_stream,
        )
        if self.origin and not (is_stream and digest == source.digest):
            raise UsageError(f"To train the model in {self.origin.path}, give a train_file.")
        if not is_stream:
            raise UsageError(
                "train_file or dataset is required with encoder_layers, loss_on_targets_only, "
                "pack_lines or image_shape."
            )
        return source


def _complete_settings(
    settings: Settings, counts: np.ndarray, pretrained: Pretrained | None, platform: str
) -> Settings:
    """Plans the clusters unless the settings name them, and records the vectors' file and size."""
    if pretrained:
        path = os.path.abspath(str(settings.config.vectors_file))
        settings = settings.with_values(vectors_file=path, vectors_size=pretrained.vectors.width)
    config = settings.config
    specs = config.clusters
    if specs is None:
        tokens = config.batch_size * config.sequence_length
        specs = clusters.plan_clusters(counts, config.d_model, tokens, platform)
        if config.vectors_mode == "initial":
            specs = [spec | {"embedding_size": config.vectors_size} for spec in specs]
    parsed = clusters.parse_clusters(specs, len(counts), config.d_model)
    descriptions = clusters.describe_clusters(
        parsed, clusters.compute_token_fractions(parsed, counts)
    )
    _log.info("%s ids in clusters: %s.", f"{len(counts):,}", "; ".join(descriptions))
    if config.task is not Task.IMAGE:
        clusters.warn_if_unsorted(parsed, counts)
    return settings.with_values(clusters=specs)
