"""Local paths and URLs alike: a URL goes to the fsspec file system of its scheme."""

import atexit
import contextlib
import functools
import os
import pathlib
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from typing import Any, BinaryIO

import fsspec

from mtf_embed.errors import UsageError

Path = str | os.PathLike[str]


def is_url(path: Path) -> bool:
    return "://" in str(path)


def get_file_system(path: Path) -> Any:
    scheme = str(path).partition("://")[0] if is_url(path) else "file"
    try:
        # Another process may write to a model directory while this one reads it.
        return fsspec.filesystem(scheme, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise UsageError(f"Can't open {path}: {error}") from error


def open_binary(path: Path) -> BinaryIO:
    return get_file_system(path).open(path, "rb") if is_url(path) else open(path, "rb")


def read_bytes(path: Path) -> bytes:
    with open_binary(path) as file:
        return file.read()


def exists(path: Path) -> bool:
    return get_file_system(path).exists(path)


def list_directory(directory: Path) -> list[str]:
    """The names in `directory`; none if there is no such directory."""
    file_system = get_file_system(directory)
    paths = file_system.ls(directory, detail=False) if file_system.isdir(directory) else []
    return [os.path.basename(path.rstrip("/")) for path in paths]


def make_directory(directory: Path) -> None:
    get_file_system(directory).makedirs(directory, exist_ok=True)


def remove(path: Path) -> None:
    """Deletes a file, a link or a whole directory, if it exists."""
    if is_url(path):
        with contextlib.suppress(FileNotFoundError):
            get_file_system(path).rm(path, recursive=True)
    elif os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    else:
        pathlib.Path(path).unlink(missing_ok=True)


def is_hidden(relative_path: str) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in relative_path.split("/"))


def expand_glob(pattern: Path) -> list[str]:
    """The file of that name, the files below that directory, or those that the pattern matches."""
    file_system = get_file_system(pattern)
    if exists(pattern) and not file_system.isdir(pattern):
        return [str(pattern)]
    matches = [pattern] if exists(pattern) else file_system.glob(str(pattern))
    paths: set[str] = set()
    for match in map(file_system._strip_protocol, matches):
        if file_system.isdir(match):
            below = file_system.find(match)
            paths.update(x for x in below if not is_hidden(x.removeprefix(match).lstrip("/")))
        elif not is_hidden(os.path.basename(match)):
            paths.add(match)
    if not paths:
        raise UsageError(f"There is no file {'in ' * exists(pattern)}{pattern}.")
    return sorted(map(file_system.unstrip_protocol, paths) if is_url(pattern) else paths)


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[str]:
    """Yields a local path to write, which replaces `path` only once it is complete."""
    directory, name = os.path.split(path)
    directory = tempfile.gettempdir() if is_url(path) else directory
    # An unpredictable name can't be a link that someone else has placed there.
    partial = os.path.join(directory, f".{name}.{uuid.uuid4().hex}.partial")
    try:
        yield partial
        if is_url(path):
            get_file_system(path).put_file(partial, str(path))
        else:
            with open(partial, "rb+") as file:
                os.fsync(file.fileno())
            os.replace(partial, path)
    finally:
        remove(partial)


@contextlib.contextmanager
def create_directory_atomically(path: str) -> Iterator[str]:
    """Yields a new local path, which becomes `path` once it is complete. A bucket gets a copy."""
    parent = tempfile.gettempdir() if is_url(path) else os.path.dirname(os.path.abspath(path))
    partial = os.path.join(parent, f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        if is_url(path):
            get_file_system(path).put(f"{partial}/", path, recursive=True)
        else:
            os.replace(partial, path)
    finally:
        remove(partial)


def write_bytes(path: Path, content: bytes) -> None:
    with write_atomically(path) as partial:
        pathlib.Path(partial).write_bytes(content)


def get_cache_directory(name: str) -> pathlib.Path:
    """A private directory in `$XDG_CACHE_HOME/mtf_embed`, or a temporary one if it is read-only."""
    home = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache")
    directory = home / "mtf_embed" / name
    with contextlib.suppress(OSError):
        directory.mkdir(0o700, parents=True, exist_ok=True)
    return directory if os.access(directory, os.W_OK) else _make_temporary_cache(name)


@functools.cache
def _make_temporary_cache(name: str) -> pathlib.Path:
    directory = tempfile.mkdtemp(prefix=f"mtf_embed-{name}-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return pathlib.Path(directory)
