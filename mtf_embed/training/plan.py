"""What a training run would need, worked out without allocating its weights."""

import dataclasses
from typing import Any

from mtf_embed.config import clusters
from mtf_embed.data.text_files import Paths
from mtf_embed.files import Path
from mtf_embed.mesh.layout import Layout, choose_layout
from mtf_embed.runtime import devices
from mtf_embed.runtime.engine import ModelSpec
from mtf_embed.runtime.selection import choose_activation_dtype
from mtf_embed.training.dataset import RunRequest

# Measured on a CPU. TensorFlow's allocator hands out chunks of up to twice the size asked for.
_ALLOCATOR_SLACK = 0.25
_PROGRAM_BYTES = 150_000_000  # The graph and its compiled kernels.


@dataclasses.dataclass(frozen=True)
class Plan:
    """Byte counts are for one device."""

    clusters: list[clusters.Cluster]
    token_fractions: list[float] | None  # None if no corpus was read.
    layout: Layout
    activation_dtype: str
    parameters: int
    microbatches: int
    microbatch_tokens: int
    weight_bytes: int
    optimizer_bytes: int
    gradient_bytes: int
    activation_bytes: int
    collective_bytes: int

    @property
    def tensor_bytes(self) -> int:
        return (
            self.weight_bytes + self.optimizer_bytes + self.gradient_bytes + self.activation_bytes
        )

    @property
    def memory_bytes(self) -> int:
        return round(self.tensor_bytes * (1 + _ALLOCATOR_SLACK)) + _PROGRAM_BYTES

    def __str__(self) -> str:
        sizes = {
            "Memory per device": self.memory_bytes,
            "  weights": self.weight_bytes,
            "  optimizer": self.optimizer_bytes,
            "  gradients": self.gradient_bytes,
            "  activations": self.activation_bytes,
            "  overhead": self.memory_bytes - self.tensor_bytes,
            "Collectives per step": self.collective_bytes,
        }
        descriptions = clusters.describe_clusters(self.clusters, self.token_fractions)
        rows = {
            **{f"Cluster {index}": text for index, text in enumerate(descriptions)},
            "Parameters": f"{self.parameters:,}",
            "Devices": f"{self.layout}, {self.activation_dtype} activations",
            "Microbatches": f"{self.microbatches} of {self.microbatch_tokens:,} tokens a device",
            **{name: f"{size / 1e6:,.1f} MB" for name, size in sizes.items()},
        }
        return "\n".join(f"{name:<22}{text}" for name, text in rows.items())


def plan(
    model_dir: Path | None = None,
    train_file: Paths | None = None,
    valid_file: Paths | None = None,
    *,
    tpu: str | None = None,
    **options: Any,
) -> Plan:
    """Takes the arguments of `train`, and changes no model. Named `clusters` need no corpus."""
    from mtf_embed.runtime.dry_run import measure_train_step

    request = RunRequest(model_dir, train_file, valid_file, tpu=tpu, **options)
    settings, counts = request.resolve_settings()
    config, platform = settings.config, request.platform
    is_xla = config.engine == "xla" or platform != "cpu"
    has_default_mesh = platform == "gpu" and config.mesh_shape is None and devices.has_gpu()
    layout = choose_layout(
        config, len(devices.get_accelerators("gpu", False)) if has_default_mesh else 1
    )
    dtype = choose_activation_dtype(config, platform, "xla" if is_xla else "placement")
    parsed = config.parsed_clusters
    fractions = None if counts is None else clusters.compute_token_fractions(parsed, counts)
    sizes = measure_train_step(ModelSpec(settings, layout, dtype, is_training=True))
    return Plan(parsed, fractions, layout, dtype, **sizes)
