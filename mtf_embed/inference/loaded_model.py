"""A trained model on its mesh: what models of text and of images share."""

from typing import Any

from mtf_embed.data.converters import get_converter
from mtf_embed.data.held_out import load_held_out
from mtf_embed.data.sources import open_dataset_source, open_file_source
from mtf_embed.data.text_files import Paths
from mtf_embed.data.vocabulary import Vocabulary
from mtf_embed.errors import UsageError
from mtf_embed.files import Path
from mtf_embed.inference.batch_runner import BatchRunner
from mtf_embed.inference.evaluation import Evaluation, evaluate_held_out
from mtf_embed.inference.generation import Generator
from mtf_embed.inference.generation_options import GenerationOptions
from mtf_embed.runtime.checkpointing import restore_variables
from mtf_embed.runtime.engine import Engine
from mtf_embed.steps.signatures import ScoreStep, Step


class LoadedModel:
    """Restored once. Each decoding strategy is built on first use, then serves every call."""

    def __init__(self, engine: Engine, vocabulary: Vocabulary, checkpoints: Path) -> None:
        self.config, self.vocabulary, self._engine = engine.config, vocabulary, engine
        self._converter = get_converter(engine.config)
        engine.compile(Step())
        self.step = restore_variables(engine, checkpoints).step

    def evaluate(
        self,
        path: Paths | None = None,
        stride: int | None = None,
        encoding: str = "utf-8",
        split: str | None = None,
        input_format: str | None = None,
    ) -> Evaluation:
        """The loss of files, or of a split of the `dataset`, read as in training.

        Its windows are `stride` tokens apart; by default they don't overlap.
        """
        if path is not None and split is None:
            source = open_file_source(path, encoding, input_format, self.config)
        elif split is not None and path is None:
            source = open_dataset_source(self.config, split)
        else:
            raise UsageError("Give either a path (input_file) or a split, not both or neither.")
        data = load_held_out(source, self.vocabulary, self.config, stride)
        return evaluate_held_out(BatchRunner(self._engine, ScoreStep()), data, self.config)

    def limit_shapes(self) -> None:
        """Trades some padding for flat memory, over calls of any length."""
        self._engine.rounds_lengths = True

    def create_generator(self, *arguments: Any, **options: Any) -> Generator:
        """Takes the fields of `GenerationOptions`."""
        return Generator(self._engine, self.vocabulary, GenerationOptions(*arguments, **options))
