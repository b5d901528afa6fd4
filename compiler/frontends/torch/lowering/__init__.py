"""ATen to Relax. Importing a family of ops adds it to the table."""

from tvmcast.compiler.frontends.torch.lowering import (
    attention,  # noqa: F401
    bags,  # noqa: F401
    convolution,  # noqa: F401
    creation,  # noqa: F401
    experts,  # noqa: F401
    fourier,  # noqa: F401
    gradients,  # noqa: F401
    grid_sampling,  # noqa: F401
    indexing,  # noqa: F401
    linear,  # noqa: F401
    normalization,  # noqa: F401
    optimizers,  # noqa: F401
    pointwise,  # noqa: F401
    reductions,  # noqa: F401
    resampling,  # noqa: F401
    scans,  # noqa: F401
    selection,  # noqa: F401
    sequences,  # noqa: F401
    shapes,  # noqa: F401
)
