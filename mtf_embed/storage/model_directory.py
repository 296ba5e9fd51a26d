"""The files of a model directory. All paths in it are relative, so it can be moved."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import filelock
import numpy as np

from mtf_embed import files
from mtf_embed.config.gin_loader import Settings
from mtf_embed.config.schema import Config
from mtf_embed.data.converters import get_converter
from mtf_embed.data.vocabulary import (
    FILE_NAMES,
    Vocabulary,
    compute_vocabulary_checksum,
)
from mtf_embed.errors import RetryableError, UsageError, make_unknown_name_error
from mtf_embed.files import Path
from mtf_embed.storage import checkpoints, migrations

FORMAT_VERSION = 2
_MANIFEST, _CONFIG = "mtf_embed.json", "config.gin"
_OPERATIVE_CONFIG = "operative_config.gin"
_LOCK = ".mtf_embed.lock"
_SUBDIRECTORIES = "checkpoints", "best", "summaries"
_CONTENTS = _CONFIG, _OPERATIVE_CONFIG, *sorted({*FILE_NAMES.values()}), *_SUBDIRECTORIES


class ModelDirectory:
    def __init__(self, path: Path) -> None:
        if not os.fspath(path):
            raise UsageError("A model directory's path is empty.")
        self.path = str(path) if files.is_url(path) else os.path.abspath(path)
        self.checkpoints, self.best, self.summaries = map(self._join, _SUBDIRECTORIES)
        self.format_1_ids = self._join("data/train.ids")

    def _join(self, name: str) -> str:
        return os.path.join(self.path, name)

    def read_manifest(self) -> dict[str, Any]:
        """The format version and the checksums; empty for a directory without a manifest."""
        path = self._join(_MANIFEST)
        if not files.exists(path):
            return {}
        try:
            manifest = json.loads(files.read_bytes(path))
            is_newer = manifest["format_version"] > FORMAT_VERSION
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{path} is damaged: {error!r}") from error
        if is_newer:
            raise UsageError(
                f"{self.path} has format version {manifest['format_version']}, but this mtf_embed "
                f"reads up to {FORMAT_VERSION}. Upgrade mtf_embed."
            )
        return manifest

    def _write_manifest(self, **entries: Any) -> None:
        manifest = entries | {"format_version": FORMAT_VERSION}
        files.write_bytes(self._join(_MANIFEST), json.dumps(manifest, indent=2).encode())

    @property
    def has_model(self) -> bool:
        has_weights = any(map(checkpoints.list_steps, [self.checkpoints, self.best]))
        return has_weights and "vocabulary" in self.read_manifest()

    def get_checkpoint_directory(self, which: str) -> str:
        directories = {"latest": self.checkpoints, "best": self.best}
        if which not in directories:
            raise make_unknown_name_error("checkpoint", which, directories)
        if not checkpoints.list_steps(directories[which]):
            reason = (
                "That needs validation data."
                if which == "best"
                else 'Only checkpoint "best" is left, which can\'t resume.'
            )
            raise UsageError(f"{self.path} has no {which} checkpoint. {reason}")
        return directories[which]

    def _require_writable(self) -> None:
        is_ours = bool(self.read_manifest())
        for name in _CONTENTS:
            if not is_ours and files.exists(self._join(name)):
                raise UsageError(
                    f"{self.path} is not a model directory, and its {name} would be "
                    "overwritten. Choose another model_dir."
                )
            if name in _SUBDIRECTORIES and os.path.islink(self._join(name)):
                raise UsageError(
                    f"{self._join(name)} is a link, and nothing is written through one."
                )

    @contextlib.contextmanager
    def acquire_write_lock(self) -> Iterator[None]:
        """Claims the directory for this process. Others may still read it.

        If the block fails before there is a model, what it has written is removed.
        """
        self._require_writable()
        is_new, lock_path = not files.exists(self.path), self._join(_LOCK)
        files.make_directory(self.path)
        if files.is_url(self.path):  # A bucket has no locks, so this machine holds one for it.
            name = hashlib.sha256(self.path.rstrip("/").encode()).hexdigest()
            lock_path = str(files.get_cache_directory("locks") / name)
        try:
            lock = filelock.FileLock(lock_path).acquire(blocking=False)
        except filelock.Timeout:
            raise RetryableError(f"Another process is writing to {self.path}.") from None
        with lock:
            was_ours = bool(self.read_manifest())
            try:
                if not was_ours:
                    self._write_manifest()
                yield
            except BaseException:
                if not (was_ours or self.has_model):
                    for name in *_CONTENTS, _MANIFEST, _LOCK:
                        files.remove(self._join(name))
                    if is_new and not files.list_directory(self.path):
                        files.remove(self.path)
                raise

    def read_settings(self) -> str:
        if not self.has_model:
            raise UsageError(f"{self.path} holds no trained model.")
        format_version = self.read_manifest()["format_version"]
        text = files.read_bytes(self._join(_CONFIG)).decode("utf-8-sig", "replace")
        return migrations.upgrade_settings(text, format_version)

    def read_vocabulary(self, config: Config) -> Vocabulary:
        """The saved vocabulary. A `vocabulary_file` in `config` must be the same one."""
        for path in filter(
            None, [config.vocabulary_file, self._join(FILE_NAMES[config.vocabulary])]
        ):
            vocabulary = get_converter(config).read_vocabulary(path)
            if compute_vocabulary_checksum(vocabulary) != self.read_manifest()["vocabulary"]:
                raise UsageError(f"{path} is not the vocabulary that this model was trained with.")
        return vocabulary

    @contextlib.contextmanager
    def replace_description(
        self,
        settings: Settings,
        vocabulary: Vocabulary,
        operative: Settings | None = None,
        **entries: Any,
    ) -> Iterator[None]:
        """Writes all but the weights, in the current format, and undoes that if the block fails.

        `operative` are the settings with the run's mesh and engine. `entries` go into the
        manifest. It needs the write lock.
        """
        paths = map(self._join, [_MANIFEST, _CONFIG, _OPERATIVE_CONFIG] if self.has_model else [])
        previous = {path: files.read_bytes(path) for path in paths if files.exists(path)}
        if not previous:
            path = self._join(FILE_NAMES[settings.config.vocabulary])
            files.write_bytes(path, vocabulary.serialize())
        entries = (
            self.read_manifest() | entries | {"vocabulary": compute_vocabulary_checksum(vocabulary)}
        )
        try:
            files.write_bytes(self._join(_CONFIG), settings.to_gin().encode())
            if operative:
                text = operative.to_gin(omitted_names=())
                files.write_bytes(self._join(_OPERATIVE_CONFIG), text.encode())
            self._write_manifest(**entries)
            yield
        except Exception:
            for path, content in previous.items():
                files.write_bytes(path, content)
            raise
        for directory in self.checkpoints, self.best:
            migrations.upgrade_checkpoints(directory)

    def create_model(
        self, settings: Settings, vocabulary: Vocabulary, weights: Mapping[str, np.ndarray]
    ) -> None:
        """Makes `weights` step 0 of a new run."""
        with self.acquire_write_lock():
            if self.has_model:
                raise UsageError(f"{self.path} already holds a model.")
            with self.replace_description(
                settings, vocabulary, corpus=None, vectors=None, origin=None
            ):
                checkpoints.write_arrays(self.checkpoints, weights)
