"""ATen to Relax. Importing a family of ops adds it to the table."""

from tvmcast.compiler.lowering import (  # noqa: F401
    convolution,
    creation,
    gradients,
    indexing,
    linear,
    normalization,
    pointwise,
    reductions,
    resampling,
    shapes,
)
