"""Runs a loop of tiny ops on one thread, since scheduling them would cost more than they do.

Large ops still use every core. Inside such a loop TensorFlow does not swap in oneDNN's kernels:
a gain for tiny ops, which start sooner in Eigen's, but matmuls must request theirs.
"""

import contextvars
from collections.abc import Callable
from typing import Any

from mtf_embed.compat import tf, tf2

INLINE_RUN_OPTIONS = tf.RunOptions(inter_op_thread_pool=-1)
_EXECUTOR = "SINGLE_THREADED_EXECUTOR"

# None outside a single-threaded loop.
_packs_weights = contextvars.ContextVar[bool | None]("packs_weights", default=None)


def is_single_threaded() -> bool:
    return _packs_weights.get() is not None


def may_pack_weights() -> bool:
    return bool(_packs_weights.get())


def run_single_threaded(loop: Callable[..., Any], *arguments: Any, pack: bool = False) -> Any:
    """`loop(*arguments)`, on one CPU device that has oneDNN and a native activation type.

    Run it `INLINE_RUN_OPTIONS`. In a pool, each `tf.cond` would wait for a second free thread, and
    enough loops at once would wait forever. With `pack`, variables must never change: matmuls
    keep a copy of them in their kernel's order, where they would otherwise make one at each step.
    """
    function = tf2.function(
        lambda: loop(*arguments), autograph=False, experimental_attributes={"_noinline": True}
    )
    token = _packs_weights.set(pack)
    try:
        with tf2.experimental.function_executor_type(_EXECUTOR):
            traced = function.get_concrete_function()
    finally:
        _packs_weights.reset(token)
    traced.add_to_graph()
    # The session has optimized the function already. A plain call would do so again.
    options = tf.ConfigProto()
    options.graph_options.rewrite_options.disable_meta_optimizer = True
    results = tf.raw_ops.StatefulPartitionedCall(
        args=traced.captured_inputs,
        Tout=tf.nest.flatten(traced.output_dtypes),
        f=traced,
        config_proto=options.SerializeToString(),
        executor_type=_EXECUTOR,
    )
    return tf.nest.pack_sequence_as(traced.output_dtypes, results)
