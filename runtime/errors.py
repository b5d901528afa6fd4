"""The errors that tvmcast raises."""


class TvmcastError(Exception):
    """Base of every error that tvmcast itself raises."""


class ArgumentError(TvmcastError, ValueError, TypeError):
    """An argument has the wrong type, shape, dtype, device or value."""


class CaptureError(TvmcastError, RuntimeError):
    """The model cannot be traced into one graph."""


class UnsupportedOpError(TvmcastError, NotImplementedError):
    """The model uses ops that have no lowering."""


class TargetError(TvmcastError, ValueError):
    """A target is unknown, or cannot be built or run here."""


class PolicyError(TvmcastError, ValueError):
    """A precision, a policy or a policy file is not valid."""


class OutOfRangeError(TvmcastError, IndexError):
    """An index tensor points outside the tensor that it indexes."""


class DivisionError(TvmcastError, ZeroDivisionError, RuntimeError):
    """An integer was divided by zero. PyTorch raises RuntimeError for this."""


class CheckError(TvmcastError, RuntimeError):
    """An assertion in the model failed."""


class AllocationError(TvmcastError, MemoryError, RuntimeError):
    """Memory could not be allocated. PyTorch raises RuntimeError for this."""
