"""Runs the model's programs on arrays, with random weights."""

import functools
import zlib
from unittest import mock

import numpy as np
import pytest

from mtf_embed.compat import tf
from mtf_embed.config.gin_loader import Settings
from mtf_embed.config.schema import Config
from mtf_embed.data.converters import get_converter
from mtf_embed.data.rows import stack_rows
from mtf_embed.data.words import WordVocabulary
from mtf_embed.decoding.loop import DecodeState, run_decode_loop
from mtf_embed.inference.batch_runner import BatchRunner
from mtf_embed.inference.generation import Generator
from mtf_embed.inference.generation_options import GenerationOptions
from mtf_embed.runtime.placement import has_native_bfloat16
from mtf_embed.runtime.selection import Runtime
from mtf_embed.steps import decode, train
from mtf_embed.steps.signatures import DecodeStep, InputSpec, ScoreStep, Step, Strategy, TrainStep
from mtf_embed.storage.variables import ITERATE_PREFIX, to_slices

needs_native_bfloat16 = pytest.mark.skipif(
    not has_native_bfloat16(), reason="needs a CPU with bfloat16"
)
VOCAB = 11
SMALL = {
    "d_model": 8,
    "d_ff": 16,
    "num_heads": 4,
    "d_kv": 4,
    "num_experts": 4,
    "local_attention_window_size": 3,
    "compression_factor": 3,
    "relative_buckets": 8,
    "relative_max_distance": 9,
    "clusters": [{"token_count": 3}, {"token_count": 5, "embedding_size": 4}, {"token_count": 3}],
    "sequence_length": 16,
    "batch_size": 4,
    "dropout_rate": 0.0,
    "attention_dropout_rate": None,
    "activation_dtype": "float32",
    "optimizer": "adafactor",  # Muon's larger graph would slow the tests of other things.
    "average_weights": False,
}
SAMPLING = {"seed": 0, "allow_unknown": True}
EVERY_LAYER = {
    "encoder_layers": ["local_att", "compressed_att", "att", "gated_gelu"],
    "decoder_layers": ["att", "local_att", "compressed_att", "enc_att", "drd", "moe"],
}


def make_config(**values):
    return Config(**SMALL | values)


def make_random_examples(config, lengths, seed=0, min_id=2):
    """One example for each length: its fields, as lists of ids."""
    rng = np.random.default_rng(seed)
    sides = 2 if config.encoder_layers else 1
    return [[rng.integers(min_id, VOCAB, n).tolist() for _ in range(sides)] for n in lengths]


def pack_examples(config, rows):
    """A batch from rows of examples."""
    arrays = []
    for examples in rows:
        parts = [
            get_converter(config).convert_example(x, segment)
            for segment, x in enumerate(examples, 1)
        ]
        arrays.append({name: np.concatenate([p[name] for p in parts]) for name in parts[0]})
    return stack_rows(arrays, config.batch_size, config.sequence_length)


def make_random_batch(config, **keywords):
    lengths = [[5, 7], [16], [1], [2, 8, 4], [9], [3, 3, 3], [8, 8], [4, 11]][: config.batch_size]
    return pack_examples(
        config, [make_random_examples(config, x, i, **keywords) for i, x in enumerate(lengths)]
    )


def make_random_value(name, shape, scale):
    noise = np.random.default_rng(zlib.crc32(name.encode())).normal(size=shape)
    return (1 + 0.2 * noise if "norm" in name else noise * scale).astype(np.float32)


class GradientStep(TrainStep):
    def get_builder(self):
        def build(layers, dtype, program, inputs):
            metrics, gradients = train.compute_gradients(layers, dtype, program, inputs)
            named = {weight.operation.name: gradient for weight, gradient in gradients.items()}
            return {
                k: program.gather_tensor(v) for k, v in (named | {"loss": metrics["loss"]}).items()
            }

        return build


class TrainStepWithGradients(TrainStep):
    def get_builder(self):
        def build(layers, dtype, program, inputs):
            with mock.patch.object(train, "update_weights", wraps=train.update_weights) as update:
                loss = train.build_train_step(layers, dtype, program, inputs)["loss"]
            gradients = update.call_args.args[1].items()
            named = {
                f"gradient of {k.operation.name}": program.gather_tensor(v) for k, v in gradients
            }
            return named | {"loss": loss}

        return build


class Harness:
    def __init__(self, config, dynamic_shapes=True):
        self.config, self.engine = config, Runtime(config, True).create_engine(Settings(config))
        if config.engine != "xla":
            self.engine.supports_dynamic_shapes = dynamic_shapes
            # For a graph that runs once, rewriting is wasted. The tests of whole runs keep it.
            self.engine.options.graph_options.rewrite_options.disable_meta_optimizer = True
        self.engine.compile(Step())
        self.weights = {
            name: make_random_value(name, spec.shape, 0.35 if "layer" in name else 1.0)
            for name, spec in self.engine.variables.items()
        }

    def _load(self):
        shards = {}
        for name, regions in self.engine.get_local_regions().items():
            zeros = np.zeros(self.engine.variables[name].shape, np.float32)
            value = self.weights.get(name.removeprefix(ITERATE_PREFIX), zeros)
            shards[name] = {region: np.array(value[to_slices(region)]) for region in regions}
        self.engine.set_variables(shards)

    def _read_weights(self):
        weights = {name: np.full_like(value, np.nan) for name, value in self.weights.items()}
        for name, shards in self.engine.get_variables(list(weights)).items():
            for region, value in shards.items():
                weights[name][to_slices(region)] = value
        return weights

    def compile(self, build, batch):
        """Maps inputs like `batch` to the outputs of `build(layers, dtype, program, inputs)`."""
        step = mock.Mock(spec=TrainStep)
        step.get_builder.return_value = build
        step.describe_inputs.return_value = {
            k: InputSpec(v.dtype.name, v.shape) for k, v in batch.items()
        }
        run_step = self.engine.compile(step)
        self._load()
        return run_step

    def _compile(self, step, batch):
        run_step, inputs = (
            self.engine.compile(step),
            batch | {"learning_rate": 0.01, "stop_signal": 0},
        )
        self._load()
        return lambda number: {
            k: np.asarray(v) for k, v in run_step(inputs | {"step": number}).items()
        }

    def compute_gradients(self, batch):
        """The loss, and each weight's gradient by name."""
        return self._compile(GradientStep(), batch)(1)

    def make_trainer(self, batch):
        """Maps a count of steps to their losses, the first one's gradients and the last weights."""
        run_step = self._compile(TrainStepWithGradients(), batch)

        def train_steps(count):
            self._load()
            outputs = [run_step(index + 1) for index in range(count)]
            losses = np.array([x.pop("loss") for x in outputs])
            return self._read_weights() | outputs[0] | {"losses": losses}

        return train_steps

    def train(self, batch, count):
        return self.make_trainer(batch)(count)

    @functools.cached_property
    def _scorer(self):
        self._load()
        return BatchRunner(self.engine, ScoreStep())

    def score(self, batch):
        rows = [{name: x[i] for name, x in batch.items()} for i in range(len(batch["targets"]))]
        return next(self._scorer.run_batches([rows]))["log_probs"]

    def start_generations(self, prompts, **options):
        generator = Generator(
            self.engine, WordVocabulary([]), GenerationOptions(**SAMPLING | options)
        )
        rows = [get_converter(self.config).convert_prompt([*ids, 1]) for ids in prompts]
        return generator, generator.start(rows)

    def make_generator(self, **options):
        """A function from prompts, as lists of ids, to their new ids."""
        self._load()

        def generate(prompts, max_tokens=None):
            generator, generations = self.start_generations(
                prompts, max_tokens=max_tokens, **options
            )
            generator.run(generations)
            return [generation.new_ids for generation in generations]

        return generate

    def decode_log_probs(self, prompts, continuations):
        """[rows, steps, vocabulary], from decoding that is forced along `continuations`."""
        forced = np.array(continuations, np.int32)

        def search(config, decoder, request, inputs):
            ids = tf.pad(forced, [(0, tf.size(request.limits) - len(forced)), (0, 0)])

            def decode_one_token(step, state):
                model_state, last_ids = state.carry
                distribution, model_state = decoder.step(model_state, last_ids[:, None])
                is_now = tf.equal(tf.range(forced.shape[1]), step)[:, None]
                result = tf.where_v2(
                    is_now, distribution.compute_log_probs()[:, None], state.result
                )
                is_done = state.is_done | (step + 1 >= forced.shape[1])
                return DecodeState(
                    is_done, result, (model_state, tf.reshape(ids[:, step], tf.shape(last_ids)))
                )

            empty = tf.zeros([tf.size(request.limits), forced.shape[1], VOCAB])
            start = DecodeState(
                request.limits < 0, empty, (decoder.initial_state, request.last_ids)
            )
            return {"log_probs": run_decode_loop(decode_one_token, start, False)}

        builder = functools.partial(decode.build_decode_step, search, Strategy())
        generator, generations = self.start_generations(prompts)
        rows = [generator._make_row(generation, len(forced)) for generation in generations]
        self._load()
        with mock.patch.object(DecodeStep, "get_builder", return_value=builder):
            runner = BatchRunner(self.engine, DecodeStep(strategy=Strategy("forced")))
            return next(runner.run_batches([rows], **generator._inputs))["log_probs"]


def assert_all_close(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], tolerance, tolerance, err_msg=name)
