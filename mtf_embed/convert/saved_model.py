"""Writes a SavedModel that scores and generates with TensorFlow alone."""

import contextlib
import functools
import logging
from typing import Any

from mtf_embed import files
from mtf_embed.compat import tf
from mtf_embed.config.gin_loader import Settings
from mtf_embed.config.schema import Task
from mtf_embed.data.converters import ArrayOps, get_converter
from mtf_embed.data.vocabulary import FILE_NAMES, Vocabulary
from mtf_embed.errors import RetryableError, UsageError, get_first_line
from mtf_embed.inference.generation import hash_prompt
from mtf_embed.inference.generation_options import GenerationOptions, list_blocked_ids
from mtf_embed.mesh.layout import Layout
from mtf_embed.mesh.program import TensorDict
from mtf_embed.ops.fusion import disable_xla
from mtf_embed.runtime.checkpointing import restore_variables
from mtf_embed.runtime.distributed import Hosts
from mtf_embed.runtime.engine import ModelSpec
from mtf_embed.runtime.placement import PlacementEngine
from mtf_embed.special_tokens import END_ID, PAD_ID
from mtf_embed.steps.signatures import DecodeStep, ScoreStep, Step, Strategy
from mtf_embed.storage.model_directory import ModelDirectory

_log = logging.getLogger(__name__)


def write_saved_model(
    directory: ModelDirectory, settings: Settings, checkpoint: str, destination: str, beam_size: int
) -> None:
    """Writes "score" and "generate" signatures, and "beam_search" for a `beam_size` above 1."""
    config = settings.config
    if (
        config.mesh_shape
        or config.layout
        or config.engine == "xla"
        or config.devices not in ("auto", "cpu")
    ):
        _log.info("An export runs on one TensorFlow device, whatever the mesh and the engine.")
    # The serving machine may be slow at bfloat16, so only an explicit setting chooses it.
    dtype = config.activation_dtype.replace("auto", "float32")
    engine = PlacementEngine(ModelSpec(settings, Layout({}, {}), dtype, is_training=False), Hosts())
    if config.has_frozen_vectors:
        raise UsageError("Frozen vectors are kept out of the graph, so they can't be exported.")
    if config.task is Task.IMAGE or not engine.layers_accept_any_shape:
        raise UsageError(
            "Only a text model whose layers all have supports_open_shapes can be exported."
        )
    vocabulary = directory.read_vocabulary(config)
    beam_search, _ = GenerationOptions(beam_size=beam_size).choose_strategy(config)

    engine.compile(Step())
    restore_variables(engine, directory.get_checkpoint_directory(checkpoint))
    # TensorFlow Serving's standard builds have no XLA for CPUs.
    with contextlib.closing(engine), engine.graph.as_default(), disable_xla():
        model = _Signatures(engine, vocabulary)
        signatures = {
            "score": model.build_score(),
            "generate": model.build_generate(Strategy(None)),
        }
        if beam_size > 1:
            signatures["beam_search"] = model.build_generate(beam_search)
        try:
            builder = tf.saved_model.Builder(destination)
            builder.add_meta_graph_and_variables(
                engine.session, ["serve"], signatures, clear_devices=True, saver=tf.train.Saver()
            )
            builder.save()
        except tf.errors.OpError as error:
            raise RetryableError(f"Could not write the export: {get_first_line(error)}") from error
    files.write_bytes(f"{destination}/{FILE_NAMES[config.vocabulary]}", vocabulary.serialize())


def _make_signature(inputs: TensorDict, outputs: TensorDict) -> Any:
    """`predict_signature_def` would print a deprecation warning about its own insides."""

    def describe_tensor(x: tf.Tensor) -> Any:
        dtype, shape = x.dtype.as_datatype_enum, x.shape.as_proto()
        return tf.TensorInfo(name=x.name, dtype=dtype, tensor_shape=shape)

    sides = tf.nest.map_structure(describe_tensor, (inputs, outputs))
    return tf.saved_model.build_signature_def(*sides, tf.saved_model.PREDICT_METHOD_NAME)


def _join_rows(parts: list[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.RaggedTensor.from_tensor(x, padding=PAD_ID) for x in parts], 1).to_tensor()


_TENSOR_OPS = ArrayOps(
    functools.partial(tf.concat, axis=-1),
    _join_rows,
    functools.partial(tf.cumsum, axis=-1),
    tf.sign,
    tf.convert_to_tensor,
)


def _assert_then(condition: tf.Tensor, message: str, value: tf.Tensor) -> tf.Tensor:
    with tf.control_dependencies([tf.Assert(tf.reduce_all(condition), [message])]):
        return tf.identity(value)


class _Signatures:
    """Each takes rows of ids without their end tokens, padded with zeros."""

    def __init__(self, engine: PlacementEngine, vocabulary: Vocabulary) -> None:
        self._engine, self._config, self._vocabulary_size = engine, engine.config, len(vocabulary)
        self._converter = get_converter(engine.config)
        self._blocked_ids = list_blocked_ids(vocabulary, allow_unknown=False)

    def _append_end_tokens(self, ids: tf.Tensor) -> tf.Tensor:
        message = f"Ids must be from 0 to {self._vocabulary_size - 1}."
        ids = _assert_then((ids >= 0) & (ids < self._vocabulary_size), message, ids)
        return _join_rows([ids, tf.fill([tf.shape(ids)[0], 1], END_ID)])

    def _check_lengths(self, features: TensorDict) -> TensorDict:
        limit = self._config.sequence_length
        message = f"A row with its end token is longer than sequence_length, {limit}."
        return {k: _assert_then(tf.shape(v)[1] <= limit, message, v) for k, v in features.items()}

    def build_score(self) -> Any:
        names = ["source_ids", "ids"][-len(self._converter.field_names) :]
        inputs = {name: tf.placeholder(tf.int32, [None, None], name) for name in names}
        fields = list(map(self._append_end_tokens, inputs.values()))
        features = self._check_lengths(self._converter.convert_example(fields, ops=_TENSOR_OPS))
        log_probs = self._engine.build(ScoreStep().get_builder(), features)["log_probs"]
        scored = tf.ragged.boolean_mask(log_probs, features["targets"] > 0)
        outputs = {"log_prob": tf.reduce_sum(log_probs, 1), "token_log_probs": scored.to_tensor()}
        return _make_signature(inputs, outputs)

    def build_generate(self, strategy: Strategy) -> Any:
        dtypes = {"max_tokens": tf.int32}
        if strategy.beam_size == 1:
            dtypes |= {
                "temperature": tf.float32,
                "top_k": tf.int32,
                "top_p": tf.float32,
                "seed": tf.int32,
            }
        inputs = {name: tf.placeholder(dtype, [], name) for name, dtype in dtypes.items()}
        inputs["ids"] = tf.placeholder(tf.int32, [None, None], "ids")
        ids = self._append_end_tokens(inputs["ids"])
        features = self._check_lengths(self._converter.convert_prompt(ids, _TENSOR_OPS))
        last_index = tf.reduce_sum(features["segments"], 1) - 1
        is_same = tf.cast(tf.reduce_all(tf.equal(ids[:, None], ids), 2), tf.int32)
        values = features | {
            "last_index": last_index,
            "blocked_ids": tf.constant(self._blocked_ids),
            "limits": tf.minimum(self._config.sequence_length - last_index, inputs["max_tokens"]),
            "repeats": tf.reduce_sum(tf.linalg.band_part(is_same, -1, 0), 1),
            "first_steps": tf.zeros_like(last_index),
            "hypothesis_count": tf.constant(1),
            "prompt_keys": hash_prompt(ids, _TENSOR_OPS),
        }
        if strategy.beam_size == 1:
            values |= self._check_sampling_options(inputs)
        step = DecodeStep(strategy=strategy)
        names = step.describe_inputs(self._config)
        outputs = self._engine.build(
            step.get_builder(), {k: v for k, v in values.items() if k in names}
        )
        return _make_signature(inputs, {"ids": outputs["ids"][:, 0]})

    def _check_sampling_options(self, inputs: TensorDict) -> TensorDict:
        temperature, top_k, top_p = (inputs[name] for name in ("temperature", "top_k", "top_p"))
        is_valid = (temperature >= 0) & (top_k >= 0) & (top_p > 0) & (top_p <= 1)
        message = "temperature and top_k must be 0 or more, and top_p in (0, 1]."
        top_k = _assert_then(
            is_valid, message, tf.where_v2(top_k < self._vocabulary_size, top_k, 0)
        )
        return {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "seeds": tf.fill(tf.shape(inputs["ids"])[:1], inputs["seed"]),
        }
