"""Turns a lowered program into a JAX function, with a kernel in place of each named call."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from mtf_embed.kernels import attention, collectives, cross_entropy, grouped_matmul
from mtf_embed.kernels.arrays import Backend
from mtf_embed.runtime.engine import ModelSpec
from mtf_embed.runtime.programs import LoweredProgram

Kernels = Mapping[str, Callable[..., Any]]

_PREFIX = "mtf."
_DTYPES = {"i1": "bool", "bf16": "bfloat16"} | {
    f"{prefix}{bits}": f"{kind}{bits}"
    for prefix, kind in [("f", "float"), ("i", "int"), ("ui", "uint")]
    for bits in (8, 16, 32, 64)
}


def get_kernels(backend: Backend, model: ModelSpec) -> Kernels:
    def call_host(*operands: jax.Array, name: str, shape: list[int], dtype: str) -> jax.Array:
        function, result = getattr(model, name), jax.ShapeDtypeStruct(tuple(shape), dtype)
        return jax.pure_callback(lambda *x: function(*map(np.asarray, x)), result, *operands)

    return {
        "axis_index": collectives.get_axis_index,
        "all_reduce": collectives.all_reduce,
        "all_gather": collectives.all_gather,
        "all_to_all": collectives.all_to_all,
        "permute": collectives.permute,
        "attention": functools.partial(attention.attend, backend=backend),
        "cross_entropy": functools.partial(cross_entropy.compute_cross_entropy, backend=backend),
        "grouped_matmul": functools.partial(grouped_matmul.multiply_groups, backend=backend),
        "host_call": call_host,
    }


def link_program(program: LoweredProgram, kernels: Kernels) -> Callable[..., list[jax.Array]]:
    """Maps one device's inputs, and its variables by name, to the program's results."""
    primitive = core.Primitive("program")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, names: _read_result_types(program.stablehlo))
    mlir.register_lowering(primitive, functools.partial(_lower, program.stablehlo, kernels))
    return lambda inputs, variables: primitive.bind(
        *inputs, *variables.values(), names=tuple(variables)
    )


def _get_abstract_value(mlir_type: Any) -> Any:
    tensor_type = ir.RankedTensorType(mlir_type)
    dtype = jnp.dtype(_DTYPES[str(tensor_type.element_type)])
    return jax.core.ShapedArray(tuple(tensor_type.shape), dtype)


def _get_main(module: Any) -> Any:
    return ir.SymbolTable(module.operation)["main"]


@functools.lru_cache(maxsize=1)
def _read_result_types(text: str) -> list[Any]:
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        return list(map(_get_abstract_value, _get_main(module).type.results))


def _lower(text: str, kernels: Kernels, context: Any, *arguments: Any, names: Sequence[str]) -> Any:
    module = ir.Module.parse(text)
    main, calls = _get_main(module), []

    def visit(op: Any) -> Any:
        if op.name == "stablehlo.custom_call":
            if (target := op.attributes["call_target_name"].value).startswith(_PREFIX):
                options = json.loads(op.attributes["backend_config"].value)
                calls.append((op, target.removeprefix(_PREFIX), options))
        elif op.name == "stablehlo.dot_general":
            _require_full_precision(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    variables = {
        name: main.entry_block.add_argument(value.type, ir.Location.unknown())
        for name, value in zip(names, arguments[len(arguments) - len(names) :], strict=True)
    }
    signature = ir.FunctionType.get([value.type for value in arguments], main.type.results)
    main.attributes["function_type"] = ir.TypeAttr.get(signature)
    if "arg_attrs" in main.attributes:
        del main.attributes["arg_attrs"]

    differentiated = {options["call_id"] for _, name, options in calls if name == "gradient"}
    pullbacks: dict[str, tuple[Callable[..., Any], list[Any]]] = {}
    for call, name, options in calls:
        call_id, operands = options.pop("call_id", None), list(call.operands)
        with ir.InsertionPoint(call):
            if name == "variable":
                results = [variables[options["name"]]]
            elif name == "gradient":
                pullback, residuals = pullbacks[call_id]
                results = _emit(context, pullback, [operands[0], *residuals])
            elif call_id in differentiated:
                forward, pullback = _split_gradient(functools.partial(kernels[name], **options))
                output, *residuals = _emit(context, forward, operands)
                results, pullbacks[call_id] = [output], (pullback, residuals)
            else:
                results = _emit(context, functools.partial(kernels[name], **options), operands)
            # A call with several results returns them as one tuple.
            results = [stablehlo.tuple(results)] if len(results) > 1 else results
        call.results[0].replace_all_uses_with(results[0])
        call.erase()

    target = context.module_context
    symbol = mlir.merge_mlir_modules(
        target.module, "program", module, dst_symtab=target.symbol_table
    )
    return func.CallOp(signature.results, ir.FlatSymbolRefAttr.get(symbol), list(arguments)).results


def _require_full_precision(dot: Any) -> None:
    """By default, a GPU or TPU rounds a matmul's float32 operands to 10 bits or fewer."""
    if _get_abstract_value(dot.operands[0].type).dtype == jnp.float32:
        highest = stablehlo.PrecisionAttr.get("HIGHEST")
        dot.attributes["precision_config"] = ir.ArrayAttr.get([highest, highest])


def _emit(context: Any, function: Callable[..., Any], operands: list[Any]) -> list[Any]:
    """Lowers a JAX function at the insertion point."""
    inputs = [_get_abstract_value(operand.type) for operand in operands]
    jaxpr = jax.make_jaxpr(function)(*inputs)
    context = context.replace(
        primitive=None, avals_in=inputs, avals_out=jaxpr.out_avals, tokens_out=None
    )
    return list(mlir.lower_fun(core.jaxpr_as_fun(jaxpr))(context, *operands))


def _split_gradient(kernel: Callable[..., jax.Array]) -> tuple[Callable[..., Any], ...]:
    """Returns a forward pass that also gives residuals, and the backward pass that takes them."""
    state = {}

    def forward(*operands: jax.Array) -> list[jax.Array]:
        output, pullback = jax.vjp(kernel, *operands)
        residuals, state["tree"] = jax.tree.flatten(pullback)
        return [output, *residuals]

    def backward(output_grad: jax.Array, *residuals: jax.Array) -> list[jax.Array]:
        grads = jax.tree.unflatten(state["tree"], residuals)(output_grad)
        return [grad for grad in grads if grad.dtype != jax.dtypes.float0]

    return forward, backward
