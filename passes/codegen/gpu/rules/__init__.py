"""Schedule rules. Importing one adds it to the op table."""

from tvmcast.passes.codegen.builder import ctc, serial  # noqa: F401
from tvmcast.passes.codegen.gpu.rules import (  # noqa: F401
    attention,
    attention_gradients,
    ordering,
    per_thread,
    recurrent_adjoint,
    reduction,
    rounding,
    scans,
    streamed_product,
    tiled_product,
)
