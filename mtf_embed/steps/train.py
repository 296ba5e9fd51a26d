"""One training step: the loss, its gradients over the microbatches, and the update."""

from mtf_embed.compat import mtf, tf
from mtf_embed.config.schema import Config
from mtf_embed.data.converters import get_converter
from mtf_embed.mesh.microbatches import serialize_num_microbatches, sum_over_microbatches
from mtf_embed.mesh.program import Program, TensorDict
from mtf_embed.ops.prng import hash_coordinates
from mtf_embed.ops.slicewise import make_indices, map_elementwise
from mtf_embed.steps.optimizers import update_weights
from mtf_embed.steps.weights import get_batch_dims
from mtf_embed.storage.variables import ITERATE_PREFIX
from mtf_embed.transformer.model import Layers, Transformer


def count_microbatches(config: Config, impl: mtf.MeshImpl) -> int:
    batch, length = get_batch_dims(config)
    budget = config.tokens_per_microbatch_per_replica
    return serialize_num_microbatches(batch, length, impl.shape, impl.layout_rules, budget)


def compute_gradients(
    layers: Layers,
    dtype: mtf.VariableDType,
    program: Program,
    inputs: TensorDict,
    has_dropout: bool = True,
) -> tuple[dict[str, mtf.Tensor], dict[mtf.Tensor, mtf.Tensor]]:
    """Returns the loss per scored token with other metrics, and each weight's gradient."""
    config, dims = layers.config, get_batch_dims(layers.config)
    features = {
        name: program.import_feature(inputs[name], dims)
        for name in get_converter(config).feature_names
    }
    coordinates = [make_indices(features["targets"], dim) for dim in dims]
    features["dropout_keys"] = map_elementwise(
        lambda *coordinates: hash_coordinates(tf.constant(config.seed), 0, *coordinates),
        program.shard_tensor(inputs["step"], []),
        *coordinates,
    )
    tokens = mtf.reduce_sum(mtf.to_float(mtf.greater(features["targets"], 0)))
    # Outside the microbatch loop, so that its all-reduce runs once.
    denominator = mtf.maximum(tokens, 1.0)
    with tf.variable_scope(
        ITERATE_PREFIX.rstrip("/") if config.average_weights else tf.get_variable_scope()
    ):
        model = Transformer(layers, program.mesh, dtype)

    def get_weights() -> list[mtf.Tensor]:
        return [variable.value for variable in program.graph.trainable_variables]

    def process_microbatch(features: dict[str, mtf.Tensor]) -> list[mtf.Tensor]:
        loss, dropped = model.compute_loss(features, denominator, has_dropout)
        return [loss, dropped, *mtf.gradients([loss], get_weights())]

    count = count_microbatches(config, program.impl)
    loss, dropped, *gradients = sum_over_microbatches(process_microbatch, features, dims[0], count)
    metrics = {"loss": loss, "tokens": tokens, "dropped_tokens": dropped}
    return metrics, dict(zip(get_weights(), gradients, strict=True))


def build_train_step(
    layers: Layers,
    dtype: mtf.VariableDType,
    program: Program,
    inputs: TensorDict,
    has_dropout: bool = True,
) -> TensorDict:
    metrics, gradients = compute_gradients(layers, dtype, program, inputs, has_dropout)
    step, learning_rate = (
        program.shard_tensor(inputs[name], []) for name in ("step", "learning_rate")
    )
    update, metrics["gradient_norm"] = update_weights(
        layers.config, gradients, step, learning_rate, dtype.activation_dtype
    )
    values = {name: program.gather_tensor(x) for name, x in metrics.items()}
    impl = program.impl
    signals = impl.slicewise(tf.identity, inputs["stop_signal"])
    values["stop_signal"] = impl.allreduce(signals, list(range(impl.ndims)), "MAX").tensor_list[0]
    with tf.control_dependencies([program.lowered_operation(update)]):
        return {name: tf.identity(value) for name, value in values.items()}
