"""What a layer may know about the call that it is part of."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from mtf_embed.compat import mtf, tf

T = TypeVar("T")


@dataclasses.dataclass
class Context:
    """The part of upstream's context that layers need, under the same names.

    `mode` is "train", "eval", "first_part" (one pass over the prompts, which records the states)
    or "incremental" (one position, without a length dimension). In the first part, the positions
    before `initial_position` are real.
    """

    model: Any
    mesh: mtf.Mesh
    mode: str
    variable_dtype: mtf.VariableDType
    length_dim: mtf.Dimension
    position: mtf.Tensor
    sequence_id: mtf.Tensor | None = None
    # A position reads those whose write priority is at most its read priority; None reads all.
    read_priority: mtf.Tensor | None = None
    write_priority: mtf.Tensor | None = None
    # In a prefix tree, in depth-first order: the index after each token's last descendant.
    subtree_ends: mtf.Tensor | None = None
    encoder_output: mtf.Tensor | None = None
    encoder_sequence_id: mtf.Tensor | None = None
    initial_position: mtf.Tensor | None = None
    states: Sequence[mtf.Tensor] = ()
    new_states: list[mtf.Tensor] = dataclasses.field(default_factory=list)
    constant_states: list[mtf.Tensor] = dataclasses.field(default_factory=list)
    next_constant_state: int = 0
    losses: list[mtf.Tensor] | None = None
    num_microbatches: int = 1
    # False promises that a row holds one example, and then only padding.
    is_packed: bool = True
    has_dropout: bool = True
    dropout_keys: mtf.Tensor | None = None
    shared_params: dict[str, Any] = dataclasses.field(default_factory=dict)
    cache: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    @property
    def train(self) -> bool:
        return self.mode == "train"

    @property
    def activation_dtype(self) -> tf.DType:
        return self.variable_dtype.activation_dtype

    def get_states(self, count: int) -> Sequence[mtf.Tensor]:
        return self.states[len(self.new_states) :][:count]

    def record_new_states(self, states: Sequence[mtf.Tensor]) -> None:
        self.new_states.extend(states)

    def record_constant_state(self, state: mtf.Tensor) -> None:
        self.constant_states.append(state)

    def get_constant_state(self) -> mtf.Tensor:
        self.next_constant_state += 1
        return self.constant_states[self.next_constant_state - 1]


def get_or_build(context: Context, key: Hashable, make: Callable[[], T]) -> T:
    """Builds something once for all the layers of a stack."""
    # What a recomputed layer builds can't be used outside it.
    if key not in context.cache or not all(
        getattr(x, "usable", True) for x in tf.nest.flatten(context.cache[key])
    ):
        context.cache[key] = make()
    return context.cache[key]
