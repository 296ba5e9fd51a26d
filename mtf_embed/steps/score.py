"""One pass over given tokens: their log-probabilities, hidden states or embeddings."""

from mtf_embed.compat import mtf
from mtf_embed.mesh.program import Program, TensorDict
from mtf_embed.steps.weights import get_batch_dims
from mtf_embed.transformer.model import Layers, Transformer


def build_score_step(
    output: str, layers: Layers, dtype: mtf.VariableDType, program: Program, inputs: TensorDict
) -> TensorDict:
    dims = get_batch_dims(layers.config, program.get_batch_shape(inputs["targets"]))
    features = {name: program.import_feature(x, dims) for name, x in inputs.items()}
    model = Transformer(layers, program.mesh, dtype)
    compute = {
        "log_probs": lambda: model.target_log_probs(features),
        "hidden_states": lambda: model.read(features, "eval")[0],
        "embeddings": lambda: model.embed(features["targets"]),
    }
    return {output: program.gather_tensor(mtf.to_float(compute[output]()))}
