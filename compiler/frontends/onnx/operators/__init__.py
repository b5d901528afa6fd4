"""ONNX's operators in terms of PyTorch's. Importing a family adds it to the table."""

from tvmcast.compiler.frontends.onnx.operators import (
    control,  # noqa: F401
    convolution,  # noqa: F401
    creation,  # noqa: F401
    elementwise,  # noqa: F401
    indexing,  # noqa: F401
    linear,  # noqa: F401
    normalization,  # noqa: F401
    quantised,  # noqa: F401
    random,  # noqa: F401
    recurrent,  # noqa: F401
    reductions,  # noqa: F401
    resampling,  # noqa: F401
    shapes,  # noqa: F401
    signals,  # noqa: F401
)
