"""Next-token prediction: a context's hidden state and KV cache, and a hidden state's top k."""

from mtf_embed.compat import mtf, tf
from mtf_embed.mesh.program import Program, TensorDict
from mtf_embed.steps.decode import read_prompts
from mtf_embed.steps.incremental_decoder import make_distribution
from mtf_embed.steps.signatures import STATE_PREFIX, Strategy
from mtf_embed.transformer.model import Layers, Transformer


def build_read_step(
    layers: Layers, dtype: mtf.VariableDType, program: Program, inputs: TensorDict
) -> TensorDict:
    decoder, last_ids = read_prompts(layers, dtype, program, inputs, Strategy(is_constrained=True))
    # With a given state, nothing uses the pass over the prompts, so it never runs.
    given = [x for name, x in inputs.items() if name.startswith(STATE_PREFIX)]
    state = decoder.shard_state(given) if given else decoder.initial_state

    def read_last_ids() -> TensorDict:
        hidden, new_state = decoder.read(state, last_ids[:, None])
        tensors = enumerate(decoder.gather_state(new_state))
        outputs = {f"{STATE_PREFIX}{index:04d}": x for index, x in tensors}
        return outputs | {"hidden_states": tf.cast(program.gather_tensor(hidden), tf.float32)}

    return program.build_loop(read_last_ids)


def build_top_k_step(
    max_top_k: int, layers: Layers, dtype: mtf.VariableDType, program: Program, inputs: TensorDict
) -> TensorDict:
    model, vectors = Transformer(layers, program.mesh, dtype), inputs["hidden_states"]
    program.flush()  # The variables can't be created inside the loop.
    dims = [mtf.Dimension("rows", vectors.shape.as_list()[0] or 1), model.softmax.output_dim]
    masks = [inputs["mask"][cluster.start : cluster.stop] for cluster in model.softmax.clusters]

    def select_top_k() -> TensorDict:
        hidden = program.shard_tensor(tf.cast(vectors, dtype.activation_dtype), dims)
        distribution = make_distribution(program, model, hidden, masks)
        log_probs, ids = distribution.get_top_k(
            inputs["top_k"], tf.zeros_like(vectors[:, :1]), max_top_k
        )
        return {"log_probs": log_probs, "ids": ids}

    return program.build_loop(select_top_k)
