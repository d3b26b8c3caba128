"""Traces PyTorch code to StableHLO, which JAX then calls as one primitive.

A PyTorch step is thereby a function for `mesh.jit`, and sharding, donation, the cache and
checkpoints need to know nothing of PyTorch.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.extend.core import Primitive
from jax.extend.mlir import hlo_to_stablehlo, ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from xla_orch.pytorch import _kernels, _lazy
from xla_orch.pytorch._guard import Guard
from xla_orch.pytorch._tensors import numpy_dtype, to_numpy, torch_dtype

# torch_xla's seed, counters and kernels are global, and so is a module's state while it is traced.
TRACING = threading.RLock()


@dataclass(frozen=True, eq=False)
class Graph:
    """Traced PyTorch code. Its sources are the inputs, then the seed, then the dropout masks."""

    module: bytes
    arguments: tuple[int | np.ndarray, ...]  # of the module: a source's position, or a constant
    masks: tuple[tuple[tuple[int, ...], float], ...]  # shape, and the probability of True
    results: tuple[jax.core.ShapedArray, ...]
    unchanged: dict[int, int]  # results that are simply a source
    tree: Any

    @property
    def like(self) -> Any:
        """The results' shapes and types."""
        return self.tree.unflatten(jax.ShapeDtypeStruct(r.shape, r.dtype) for r in self.results)

    def __call__(self, key: jax.Array, *inputs: Any) -> Any:
        """Stages the graph into the JAX trace in progress, which must have 64-bit types on."""
        sources = jax.tree.leaves(inputs)
        sources.append(jax.random.bits(key, (), jnp.uint64).astype(jnp.int64))
        for number, (shape, keep) in enumerate(self.masks):
            sources.append(_mask(jax.random.fold_in(key, number), shape, keep))
        used = [sources[each] for each in self.arguments if isinstance(each, int)]
        results = _call.bind(*used, graph=self)
        for result, source in self.unchanged.items():
            results[result] = sources[source]
        return self.tree.unflatten(results)


def _mask(key: jax.Array, shape: tuple[int, ...], keep: float) -> jax.Array:
    """Counter-based, so each device draws only its own part, and the mesh does not change it."""
    return jax.random.bits(key, shape, jnp.uint32) < np.uint32(min(keep * 2**32, 2**32 - 1))


def trace(fn: Callable[..., Any], *inputs: Any) -> Graph:
    """Traces `fn(guard, *tensors)`. Inputs are pytrees of anything with a shape and a dtype."""
    # Autograd has no thread for a device that appeared after the process's first backward pass.
    with TRACING, torch.inference_mode(False), torch.autograd.set_multithreading_enabled(False):
        guard = Guard()
        try:
            return _trace(guard, fn, inputs)
        finally:
            guard.expire()


def _trace(guard: Guard, fn: Callable[..., Any], inputs: Any) -> Graph:
    masks = []

    def source(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        parameter, tensor = _lazy.placeholder(shape, dtype)
        guard.parameters.append(parameter)
        return guard.track(tensor)

    def draw(shape: tuple[int, ...], keep: float) -> torch.Tensor:
        if torch._C._current_graph_task_id() != -1:
            guard.refuse(
                "Dropout ran in the backward pass, where it would draw another mask than in the "
                "forward pass. Turn activation checkpointing off around dropout."
            )
        masks.append((shape, keep))
        return source(shape, torch.bool)

    tensors = jax.tree.map(lambda x: source(x.shape, torch_dtype(x.dtype)), inputs)
    seed = _lazy.bindings()._get_base_seed_as_tensor(str(_lazy.DEVICE))
    guard.parameters.append(seed)
    with _kernels.overridden(draw), guard.watching():
        results, tree = jax.tree.flatten(fn(guard, *tensors))
        results = [result.detach() for result in results]
    if not guard.varies(torch.rand((), device=_lazy.DEVICE)):
        guard.refuse(
            "The traced code set torch_xla's seed or ended its step, so that its random numbers "
            "would be the same at every call. Remove manual_seed, sync and mark_step from it."
        )
    # With a second result, the root is a tuple whatever the function returned.
    context = _lazy.lowering([*map(guard.lift, results), seed, seed])
    positions = {context.tensor_parameter_id(p): i for i, p in enumerate(guard.parameters)}
    arguments = tuple(
        positions[number] if number in positions else to_numpy(tensor.cpu())
        for number, tensor in sorted(context.device_parameter_id_tensor_mapping().items())
    )
    module, forwarded = _to_stablehlo(context.hlo(), len(results))
    avals = tuple(jax.core.ShapedArray(tuple(r.shape), numpy_dtype(r.dtype)) for r in results)
    unchanged = {}
    for result, argument in forwarded.items():
        position = arguments[argument]
        if isinstance(position, int) and guard.parameters[position].dtype == results[result].dtype:
            unchanged[result] = position
    return Graph(module, arguments, tuple(masks), avals, unchanged, tree)


def _to_stablehlo(hlo: bytes, count: int) -> tuple[bytes, dict[int, int]]:
    """The module, and which of its first `count` results are arguments passed through."""
    with mlir.make_ir_context(), ir.Location.unknown():
        module = ir.Module.parse(hlo_to_stablehlo(hlo))
        body = _main(module).entry_block
        for op in list(body.operations):
            if op.name == "stablehlo.reshape" and op.operands[0].type == op.result.type:
                op.result.replace_all_uses_with(op.operands[0])
                op.erase()
        numbers = {argument: number for number, argument in enumerate(body.arguments)}
        returned = list(body.operations[len(body.operations) - 1].operands)[:count]
        forwarded = {i: numbers[value] for i, value in enumerate(returned) if value in numbers}
        return mlir.module_to_bytecode(module), forwarded


def _main(module: ir.Module) -> Any:
    return ir.SymbolTable(module.operation)["main"]


def _lower(ctx: mlir.LoweringRuleContext, *values: ir.Value, graph: Graph) -> Sequence[ir.Value]:
    target = ctx.module_context
    module = ir.Module.parse(graph.module)
    signature = _main(module).type
    name = mlir.merge_mlir_modules(target.module, "torch", module, dst_symtab=target.symbol_table)
    given = iter(values)
    operands = [next(given) if isinstance(a, int) else mlir.ir_constant(a) for a in graph.arguments]
    call = func.CallOp(signature.results, ir.FlatSymbolRefAttr.get(name), operands)
    # torch_xla sometimes computes in a wider type than the tensor says that it has.
    return [
        stablehlo.convert(ir.RankedTensorType.get(a.shape, mlir.dtype_to_ir_type(a.dtype)), value)
        for value, a in zip(call.results, graph.results, strict=False)
    ]


_call = Primitive("torch")
_call.multiple_results = True
_call.def_abstract_eval(lambda *_, graph: graph.results)
mlir.register_lowering(_call, _lower)
