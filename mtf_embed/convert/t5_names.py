"""How the settings and weights of a Hugging Face T5 correspond to ours."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from mtf_embed.config.clusters import INPUT_EMBEDDING, OUTPUT_EMBEDDING, list_table_names
from mtf_embed.config.schema import Config

# T5's name for each of our settings.
SETTINGS = {x: x for x in ("d_model", "d_ff", "num_heads", "d_kv", "dropout_rate")} | {
    "relative_buckets": "relative_attention_num_buckets",
    "relative_max_distance": "relative_attention_max_distance",
    "norm_epsilon": "layer_norm_epsilon",
}

# How T5 is fine-tuned. Muon suits weights that it trained itself, and averaging doubles the memory.
TRAINING_SETTINGS: dict[str, Any] = {
    "optimizer": "adafactor",
    "average_weights": False,
    "dropout_start_epoch": 0.0,
}


class Weight(NamedTuple):
    """Ours is T5's, times `scale`, with the axis `head_axis` split into heads."""

    name: str
    t5_name: str
    scale: float = 1.0
    head_axis: int | None = None


def list_layers(feed_forward: str, encoder_count: int, decoder_count: int) -> dict[str, Any]:
    return {
        "encoder_layers": ["att", feed_forward] * encoder_count,
        "decoder_layers": ["att", "enc_att", feed_forward] * decoder_count,
    }


def list_weights(config: Config, scales_output: bool) -> Iterator[Weight]:
    """Where we scale logits and T5 does not, the weights make up for it."""
    width = config.d_model
    embedding, softmax = (
        list_table_names(x, [width], width)[0].rows for x in (INPUT_EMBEDDING, OUTPUT_EMBEDDING)
    )
    yield Weight(embedding, "shared")
    if not config.tie_embeddings:
        yield Weight(softmax, "lm_head", 1 if scales_output else width**0.5)
    for side, block_size in ("encoder", 2), ("decoder", 3):
        yield Weight(f"{side}/final_norm", f"{side}.final_layer_norm")
        bias = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias"
        yield Weight(f"{side}/layer_000/Attention/relative_bias", bias)
        for index, (kind, _) in enumerate(config.list_layers(side)):
            scope = f"{side}/layer_{index:03d}"
            prefix = "{}.block.{}.layer.{}".format(side, *divmod(index, block_size))
            yield Weight(f"{scope}/norm", f"{prefix}.layer_norm")
            if kind in ("att", "enc_att"):
                prefix += ".SelfAttention" if kind == "att" else ".EncDecAttention"
                for name in "qkvo":
                    scale = config.d_kv**0.5 if name == "q" else 1
                    yield Weight(
                        f"{scope}/Attention/{name}", f"{prefix}.{name}", scale, int(name == "o")
                    )
            else:
                inputs = {"wi": "wi"} if kind == "drd" else {"gate": "wi_0", "wi": "wi_1"}
                for name, t5_name in (inputs | {"wo": "wo"}).items():
                    yield Weight(
                        f"{scope}/FeedForward/{name}", f"{prefix}.DenseReluDense.{t5_name}"
                    )
