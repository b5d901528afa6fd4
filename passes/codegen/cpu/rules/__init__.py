"""Schedule rules, one to a file. Importing one adds it to the op table."""

from tvmcast.passes.codegen.builder import ctc  # noqa: F401
from tvmcast.passes.codegen.cpu.rules import (  # noqa: F401
    attention_choice,
    attention_gradients,
    gemm,
    non_finite_terms,
    prim_func,
    quantize,
    recurrent,
    recurrent_adjoint,
    reduction,
    rounding,
    scans,
    sequential,
    sort,
    stencil,
    winograd,
)
