"""Generation: a pass over the prompts, then a loop of one position at a time."""

import functools
from collections.abc import Callable

from mtf_embed.compat import mtf, tf
from mtf_embed.config.schema import Config
from mtf_embed.data.converters import get_converter
from mtf_embed.decoding import sampling
from mtf_embed.decoding.beam import beam_search
from mtf_embed.decoding.constraints import Constraints
from mtf_embed.decoding.loop import DecodeRequest, IncrementalDecoder
from mtf_embed.mesh.program import Program, TensorDict
from mtf_embed.ops.kernel_calls import call_host
from mtf_embed.ops.prng import hash_coordinates
from mtf_embed.ops.reshard import get_replicated_dim
from mtf_embed.special_tokens import PAD_ID
from mtf_embed.steps.incremental_decoder import TransformerDecoder
from mtf_embed.steps.signatures import Builder, Strategy, match_samplers
from mtf_embed.steps.weights import get_batch_dims
from mtf_embed.transformer.model import Layers, Transformer

Search = Callable[[Config, IncrementalDecoder, DecodeRequest, TensorDict], TensorDict]


def make_builder(strategy: Strategy) -> Builder:
    return functools.partial(build_decode_step, functools.partial(_search, strategy), strategy)


def read_prompts(
    layers: Layers,
    dtype: mtf.VariableDType,
    program: Program,
    inputs: TensorDict,
    strategy: Strategy,
) -> tuple[TransformerDecoder, tf.Tensor]:
    """Returns a decoder that has read all but the last id of each prompt, and those ids."""
    config = layers.config
    batch, length = get_batch_dims(config, inputs["inputs"].shape.as_list())
    names = inputs.keys() & get_converter(config).feature_names
    features = {
        x: program.shard_tensor(inputs[x], [batch, get_replicated_dim(length)])
        for x in sorted(names)
    }
    decoder = TransformerDecoder(
        program,
        Transformer(layers, program.mesh, dtype),
        features,
        inputs["last_index"],
        strategy.beam_size,
        inputs.get("blocked_ids", tf.constant([PAD_ID])),
        has_prompts=strategy.is_constrained or not config.encoder_layers,
    )
    return decoder, tf.gather(inputs["inputs"], inputs["last_index"], batch_dims=1)


def build_decode_step(
    search: Search,
    strategy: Strategy,
    layers: Layers,
    dtype: mtf.VariableDType,
    program: Program,
    inputs: TensorDict,
) -> TensorDict:
    decoder, last_ids = read_prompts(layers, dtype, program, inputs, strategy)
    capacity = inputs["inputs"].shape.as_list()[1] or tf.maximum(tf.reduce_max(inputs["limits"]), 1)
    constraints = _make_constraints(program, inputs) if strategy.is_constrained else None
    request = DecodeRequest(last_ids, inputs["limits"], capacity, constraints)
    return program.build_loop(lambda: search(layers.config, decoder, request, inputs))


def _make_constraints(program: Program, inputs: TensorDict) -> Constraints:
    def find_stops(ids: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        operands, result = (
            [ids, length, inputs["stop_bytes"]],
            tf.TensorSpec(ids.shape[:1], tf.bool),
        )
        return tf.cond(
            inputs["stop_bytes"][0] > 0,
            lambda: call_host(program.impl, "find_stops", program.find_stops, operands, result),
            lambda: tf.zeros_like(ids[:, 0], tf.bool),
        )

    history = inputs["history"], inputs["history_lengths"]
    return Constraints(*history, inputs["min_tokens"], inputs["ngram_size"], find_stops)


def _search(
    strategy: Strategy,
    config: Config,
    decoder: IncrementalDecoder,
    request: DecodeRequest,
    inputs: TensorDict,
) -> TensorDict:
    if strategy.sampler == "beam":
        return beam_search(
            decoder, request, config.length_penalty, inputs["hypothesis_count"]
        )._asdict()
    values = inputs["temperature"], inputs["top_k"], inputs["top_p"]
    matches = {strategy.sampler: True} if strategy.sampler else match_samplers(*values)
    sampler = sampling.make_sampler(matches, sampling.SamplingOptions(*values, strategy.max_top_k))
    # Other prompts thus never change a prompt's sample, and its repeats differ.
    seeds = hash_coordinates(inputs["seeds"], 0, inputs["prompt_keys"], inputs["repeats"])
    ids = sampling.sample(decoder, request, sampler, seeds, inputs["first_steps"])
    return {"ids": ids[:, None]}
