"""Functions on one device's slices: when XLA fuses them, and how they are differentiated."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mtf_embed.compat import tf, tf2
from mtf_embed.ops.base import is_in_xla_context

# Below this many elements, compiling and launching cost more than fusion saves.
MIN_FUSED_ELEMENTS = 2**16

TensorTuple = tuple[tf.Tensor, ...]

_is_xla_allowed = contextvars.ContextVar("is_xla_allowed", default=True)


@contextlib.contextmanager
def disable_xla() -> Iterator[None]:
    """Graphs built inside the block have plain TensorFlow ops only."""
    token = _is_xla_allowed.set(False)
    try:
        yield
    finally:
        _is_xla_allowed.reset(token)


def may_compile() -> bool:
    return _is_xla_allowed.get() and not is_in_xla_context()


@functools.lru_cache(maxsize=1024)
def jit_compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` under XLA, which compiles it once for each shape that it meets."""
    traced = tf2.function(function, jit_compile=True, autograph=False)
    # A direct call has a control flow context of its own, which breaks a TensorFlow 1 loop.
    return lambda *arguments: traced.get_concrete_function(*arguments)(*arguments)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A function of tensors, with its constant options.

    With `fuse`, large inputs of known shape go through XLA, which makes one pass over memory
    where TensorFlow makes one per op. Matmuls are faster outside it on a CPU.
    """

    function: Callable[..., Any]
    options: tuple[tuple[str, Any], ...]
    fuse: bool

    @property
    def name(self) -> str:
        return self.function.__name__.strip("_<>")

    def __call__(self, *inputs: tf.Tensor) -> TensorTuple:
        if self.should_fuse(inputs):
            return _compile_forward_and_backward(self)[0](*inputs)
        return self.call_unfused(*inputs)

    def should_fuse(self, inputs: Sequence[tf.Tensor]) -> bool:
        counts = [x.shape.num_elements() for x in inputs]
        if not self.fuse or None in counts or not may_compile():
            return False
        return max(counts) >= MIN_FUSED_ELEMENTS

    def call_unfused(self, *inputs: tf.Tensor) -> TensorTuple:
        return tuple(tf.nest.flatten(self.function(*inputs, **dict(self.options))))


def compute_vjp(kernel: Kernel, *inputs: tf.Tensor) -> tuple[Any, ...]:
    """Returns the function from output gradients to input gradients, then the outputs."""
    if kernel.should_fuse(inputs):
        # Recomputing inside the fused gradient is cheaper than storing the intermediates.
        forward, backward = _compile_forward_and_backward(kernel)
        return (lambda *gradients: backward(inputs, gradients), *forward(*inputs))
    return _record_vjp(kernel, inputs)


def _record_vjp(kernel: Kernel, inputs: Sequence[tf.Tensor]) -> tuple[Any, ...]:
    # The copies keep the gradients of a tensor that is passed twice apart.
    inputs = [tf.identity(x) if x.dtype.is_floating else x for x in inputs]
    sources = [x for x in inputs if x.dtype.is_floating]
    with tf2.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(sources)
        outputs = kernel.call_unfused(*inputs)

    def pullback(*gradients: tf.Tensor | None) -> TensorTuple:
        used = [(y, dy) for y, dy in zip(outputs, gradients, strict=True) if dy is not None]
        results = tape.gradient([y for y, _ in used], sources, [dy for _, dy in used])
        return tuple(map(_to_dense, results, sources))

    return (pullback, *outputs)


def _to_dense(gradient: Any, source: tf.Tensor) -> tf.Tensor:
    if gradient is None:
        return tf.zeros_like(source)
    if isinstance(gradient, tf.IndexedSlices):
        gradient = tf.unsorted_segment_sum(gradient.values, gradient.indices, tf.shape(source)[0])
    gradient.set_shape(source.shape)
    return gradient


@functools.lru_cache(maxsize=1024)
def _compile_forward_and_backward(
    kernel: Kernel,
) -> tuple[Callable[..., TensorTuple], Callable[..., TensorTuple]]:
    def forward(*inputs: tf.Tensor) -> TensorTuple:
        return kernel.call_unfused(*inputs)

    def backward(inputs: TensorTuple, gradients: TensorTuple) -> TensorTuple:
        return _record_vjp(kernel, inputs)[0](*gradients)

    forward.__name__, backward.__name__ = kernel.name, f"{kernel.name}_gradient"
    return jit_compile(forward), jit_compile(backward)
