"""Replacements for `triton_base.launch` that need no GPU.

Triton chooses between its interpreter and its compiler at import, so the compiler has its own
process: python -m tests.kernels.triton_backends COMPUTE_CAPABILITY DTYPE CASE...
"""

import functools
import json
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch

from tools.gpu.kernel_checks import CASES

POINTER_TYPES = {"float32": "*fp32", "bfloat16": "*bf16", "int32": "*i32"}


def interpret_kernel(kernel, grid, inputs, outputs, tiling, **constants):
    """Outputs start as NaN, so that an unwritten element shows."""

    def run(*arrays):
        results = [torch.full(shape, torch.nan) for shape, _ in outputs]
        tensors = [torch.tensor(np.array(x)) for x in arrays]
        kernel[grid](*tensors, *results, OUTER=tiling.outer, INNER=tiling.inner, **constants)
        return [x.numpy() for x in results]

    return jax.pure_callback(run, [jax.ShapeDtypeStruct(*x) for x in outputs], *inputs)


def compile_kernel(shared_bytes, capability, kernel, grid, inputs, outputs, tiling, **constants):
    import triton

    results = [jnp.zeros(*output) for output in outputs]
    constants |= {"OUTER": tiling.outer, "INNER": tiling.inner}
    types = [POINTER_TYPES[x.dtype.name] for x in [*inputs, *results]]
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    alignments = {(index,): [["tt.divisibility", 16]] for index in range(len(types))}
    compiled = triton.compile(
        triton.compiler.ASTSource(kernel, signature, constants, alignments),
        triton.backends.compiler.GPUTarget("cuda", capability, 32),
        {"num_warps": tiling.num_warps, "num_stages": tiling.num_stages, "enable_fp_fusion": True},
    )
    name = kernel.__name__
    shared_bytes[name] = max(compiled.metadata.shared, shared_bytes.get(name, 0))
    return results


def compile_cases(capability, dtype, *names):
    """Prints the most shared memory that each kernel uses."""
    shared_bytes = {}
    launch = functools.partial(compile_kernel, shared_bytes, capability)
    with mock.patch("mtf_embed.kernels.triton_base.launch", launch):
        for name in names:
            case = CASES[name]()
            operands = [jnp.asarray(x, dtype) for x in case.operands]
            jax.eval_shape(functools.partial(case.run_kernel, backend="cuda"), *operands)
    print(json.dumps(shared_bytes))


if __name__ == "__main__":
    compile_cases(int(sys.argv[1]), *sys.argv[2:])
