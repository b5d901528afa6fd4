"""Lowers TIR by TVM's own passes, and reads the launches out of the host's part."""

import math

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, tirx
from tvm.target import Target
from tvm.tirx.build import split_host_device_mods

from tvmcast.passes.ir.tvm_sizes import read_size
from tvmcast.runtime.core.symbolic import Size, product
from tvmcast.runtime.errors import PassError
from tvmcast.runtime.execution.generic import Launch


def _lowered(function: tirx.PrimFunc, target: Target) -> tuple[tvm.IRModule, tvm.IRModule]:
    """The function for the host, and those for the device that it launches."""
    name = str(function.attrs["global_symbol"])
    # Whoever watches our passes has no use for these, and may skip some.
    with tvm.transform.PassContext(), target:
        module = tirx.transform.BindTarget(target)(tvm.IRModule({name: function}))
        try:
            module = tirx.get_tir_pipeline("default")[0](module)
        except (RuntimeError, ValueError, TypeError) as error:
            raise PassError(f"TVM cannot lower {name} for {target.kind.name}: {error}") from error
        host, devices = split_host_device_mods(module)
        for_device = tirx.get_tir_pipeline("default")[2]()
        return host, tvm.IRModule(
            {k: f for x in devices.values() for k, f in for_device(x).functions_items()}
        )


def for_cpu(function: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    """The function as LLVM's code generator takes it, with a packed entry."""
    ((name, packed),) = _lowered(function, target)[0].functions_items()
    # TVM would take these from a tensor argument, to say where temporaries go.
    for key, value in (("device_id", 0), ("device_type", target.get_target_device_type())):
        told = tirx.AttrStmt("default", key, tirx.IntImm("int32", value), packed.body)
        packed = packed.with_body(told)
    with tvm.transform.PassContext():
        finished = tirx.get_tir_pipeline("default")[1]()(tvm.IRModule({name: packed}))
    return finished[name].without_attr("tirx.is_entry_func")


def _exact(number: tirx.FloatImm) -> ir.Expr:
    """The number, or else its bits: TVM writes only seven digits into source."""
    dtype = str(number.ty.dtype)
    if dtype not in ("float32", "float64") or not math.isfinite(number.value):
        return number
    value, integers = np.array(number.value, dtype), dtype.replace("float", "int")
    if np.array(float(f"{number.value:e}"), dtype) == value:
        return number
    # C takes the operand's address, which a bare literal does not have.
    bits = tirx.IntImm(integers, value.view(integers).item())
    return tirx.reinterpret(dtype, tirx.BitwiseOr(bits, bits))


def for_device(
    function: tirx.PrimFunc, target: Target, tensors: dict[str, int], sizes: dict[str, Size]
) -> tuple[list[tirx.PrimFunc], list[Launch], list[Size]]:
    """The device's functions, their launches, and the bytes of each temporary buffer.

    `tensors` and `sizes` say what each parameter stands for, by its name.
    """
    host, device = _lowered(function, target.with_host(target.host or "llvm"))
    defined: dict[ir.Var, ir.Expr] = {}
    temporaries: dict[ir.Var, Size] = {}
    launches: list[Launch] = []

    def value_of(var: ir.Var) -> Size:
        return sizes[str(var.name)] if str(var.name) in sizes else read_size(defined[var], value_of)

    def argument(x: ir.Expr) -> tuple[str, Size]:
        if isinstance(x.ty, ir.PrimType):
            return str(x.ty.dtype), read_size(x, value_of)
        buffer = x.args[0] if isinstance(x, ir.Call) else x
        if buffer in temporaries:
            return "temporary", list(temporaries).index(buffer)
        name = str(buffer.name)
        return ("tensor", tensors[name]) if name in tensors else argument(defined[buffer])

    def allocate(node: tirx.AllocBuffer) -> None:
        elements = product(read_size(extent, value_of) for extent in node.buffer.shape)
        temporaries[node.buffer] = elements * tvm_ffi.dtype(str(node.buffer.dtype)).itemsize

    def launch(call: ir.Call) -> None:
        if getattr(call.op, "name", "") == "tirx.call_ffi_kernel":
            name, *given = call.args
            tags = list(map(str, call.attrs.launch_params))
            count = len(given) - len(tags)
            extents = {tag: read_size(x, value_of) for tag, x in zip(tags, given[count:])}
            grid, block = (
                tuple(extents.pop(f"{level}Idx.{axis}", 1) for axis in "xyz")
                for level in ("block", "thread")
            )
            if extents:
                raise PassError(
                    f"{name.value} is launched with {min(extents)}, which no runtime takes"
                )
            launches.append(
                Launch(str(name.value), list(map(argument, given[:count])), grid, block)
            )

    readers = [
        (tirx.Bind, lambda node: defined.update({node.var: node.value})),
        (tirx.DeclBuffer, lambda node: defined.update({node.buffer: node.data})),
        (tirx.AllocBuffer, allocate),
        (ir.Call, launch),
    ]
    (caller,) = host.functions.values()
    tvm_ffi.structural_walk(caller.body, readers)
    functions = [
        tvm_ffi.structural_map(x, (tirx.FloatImm, _exact)) for x in device.functions.values()
    ]
    return functions, launches, list(temporaries.values())
