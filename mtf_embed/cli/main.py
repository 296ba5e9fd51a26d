"""Runs a command, and prints results to stdout and everything else to stderr."""

import atexit
import errno
import gc
import importlib
import logging
import os
import sys
from collections.abc import Iterable, Sequence

from tqdm.contrib.logging import logging_redirect_tqdm

from mtf_embed.cli.commands import Line
from mtf_embed.cli.parser import parse_arguments
from mtf_embed.errors import LostHostError, RetryableError, UsageError

_ALLOCATIONS_PER_COLLECTION = 50_000


def run(arguments: Sequence[str]) -> Iterable[Line]:
    """The lines that the command prints."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # For --module_import.
    if arguments and arguments[0] == "estimator":
        importlib.import_module("mtf_embed.cli.estimator").run_estimator(arguments[1:])
        return []
    command, options = parse_arguments(arguments or ["--help"])
    for module in options.pop("module_import", []):
        _import_module(module)
    return command.run(**options)


def _import_module(name: str) -> None:
    try:
        importlib.import_module("mtf_embed.compat")  # Mesh TensorFlow can't be imported without it.
        importlib.import_module(name)
    except ImportError as error:
        raise UsageError(f"Can't import {name}: {error}") from error


def _reserve_stdout() -> None:
    """Native libraries, such as Gloo, log to descriptor 1, where only results belong."""
    sys.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="surrogateescape")
    os.dup2(2, 1)


def main() -> None:
    _reserve_stdout()
    # TensorFlow makes many lasting objects, which each full collection would go through.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)
    logger = logging.getLogger("mtf_embed")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    try:
        with logging_redirect_tqdm([logger]):
            for line in run(sys.argv[1:]):
                sys.stdout.writelines([line] if isinstance(line, str) else line)
                print(flush=True)
    except BrokenPipeError:
        os._exit(141)
    except LostHostError as error:
        print(f"mtf-embed: {error}", file=sys.stderr, flush=True)
        os._exit(os.EX_TEMPFAIL)
    except (UsageError, OSError) as error:
        print(f"mtf-embed: {error}", file=sys.stderr)
        is_retryable = isinstance(error, RetryableError | ConnectionError | TimeoutError)
        is_disk_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        sys.exit(os.EX_TEMPFAIL if is_retryable or is_disk_full else 1)
    except KeyboardInterrupt:
        sys.exit(130)
