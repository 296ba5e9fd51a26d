"""Lowers a training step for one device of a mesh without running it, and counts its bytes."""

import dataclasses
import math

from mtf_embed.compat import mtf, tf
from mtf_embed.mesh import memory_estimate
from mtf_embed.mesh.program import Program
from mtf_embed.ops.cross_entropy import get_block_token_count
from mtf_embed.runtime.engine import ModelSpec
from mtf_embed.steps.optimizers import update_weights
from mtf_embed.steps.signatures import TrainStep
from mtf_embed.steps.train import compute_gradients, count_microbatches
from mtf_embed.transformer.model import Layers


def measure_train_step(model: ModelSpec) -> dict[str, int]:
    """The counts of a `Plan`, from one microbatch and the update."""
    config, layout, dtype = model.settings.config, model.layout, tf.as_dtype(model.activation_dtype)
    microbatches = count_microbatches(config, mtf.MeshImpl(*layout.mesh_arguments))
    config = dataclasses.replace(config, batch_size=config.batch_size // microbatches)
    tokens = math.prod(layout.get_feature_shard_shape([config.batch_size, config.sequence_length]))
    with tf.Graph().as_default(), model.settings.apply_bindings():
        impl = memory_estimate.SingleDeviceMeshImpl(*layout.mesh_arguments, dynamic_size=tokens)
        program, specs = Program(impl), TrainStep().describe_inputs(config)
        inputs = {name: tf.placeholder(spec.dtype, spec.shape) for name, spec in specs.items()}
        types = mtf.VariableDType(activation_dtype=dtype)
        metrics, gradients = compute_gradients(Layers(config), types, program, inputs)
        program.flush()
        repeated_bytes = impl.collective_bytes
        scalar = program.shard_tensor(tf.constant(1.0), [])
        update_weights(config, gradients, scalar, scalar, dtype)
        results, losses = (
            [program.export_slices(x)[0] for x in gradients.values()],
            program.export_slices(metrics["loss"]),
        )

    def count_bytes(variables: list[mtf.Variable]) -> int:
        return sum(4 * impl.slice_size(variable.shape) for variable in variables)

    table_rows = [
        math.ceil(cluster.size / layout.get_shard_count("vocab"))
        for cluster in config.parsed_clusters
    ]
    logits = max(rows * get_block_token_count(rows, tokens, dtype) for rows in table_rows)
    weights = program.graph.trainable_variables
    return {
        "parameters": sum(variable.size for variable in weights),
        "microbatches": microbatches,
        "microbatch_tokens": tokens,
        "weight_bytes": count_bytes(weights),
        "optimizer_bytes": count_bytes(program.graph.all_variables) - count_bytes(weights),
        # The sum over microbatches is held beside each one's gradients.
        "gradient_bytes": count_bytes(weights) * min(microbatches, 2),
        "activation_bytes": memory_estimate.estimate_peak_bytes(
            [*results, *losses],
            results,
            dynamic_size=2 * tokens // config.num_experts,  # Only experts' rows are dynamic.
            loop_bytes=2 * logits * dtype.size,
        ),
        "collective_bytes": impl.collective_bytes + repeated_bytes * (microbatches - 1),
    }
