"""The errors and warnings that tvmcast raises."""

from typing import Self

from tvmcast.runtime.core.origin import Origin


class TvmcastError(Exception):
    """Base of every error that tvmcast itself raises."""


class ArgumentError(TvmcastError, ValueError, TypeError):
    """An argument has the wrong type, shape, dtype, device or value."""


class CaptureError(TvmcastError, RuntimeError):
    """The model cannot be traced into one graph."""


class UnsupportedOpError(TvmcastError, NotImplementedError):
    """The model uses ops that have no lowering."""


class PassError(TvmcastError, ValueError):
    """A pass left a module that is not valid, or that tvmcast cannot build."""


class TargetError(TvmcastError, ValueError):
    """A target is unknown, or cannot be built or run here."""


class PolicyError(TvmcastError, ValueError):
    """A precision, a policy or a policy file is not valid."""


class DeviceError(TvmcastError, RuntimeError):
    """The "tvm" device cannot do what was asked. CUDA raises RuntimeError for the like."""


class ArtifactError(TvmcastError, ValueError):
    """An artifact cannot be written, is damaged, or cannot run here."""


class VersionError(TvmcastError, ImportError):
    """An installed library is not a release that tvmcast supports."""


class KernelError(TvmcastError):
    """A check inside compiled code failed."""

    problem, origin = "", Origin()

    @classmethod
    def of(cls, problem: str, origin: Origin) -> Self:
        error = cls(f"{problem} in {origin}")
        error.problem, error.origin = problem, origin
        return error

    def at(self, origin: Origin) -> Self:
        return self.of(self.problem, origin)


class OutOfRangeError(KernelError, IndexError, RuntimeError):
    """An index tensor points outside the tensor that it indexes."""


class DivisionError(KernelError, ZeroDivisionError, RuntimeError):
    """An integer was divided by zero. PyTorch raises RuntimeError for this."""


class CheckError(KernelError, RuntimeError, ValueError):
    """An assertion in the model failed. transformers raises ValueError for its own."""


class PrecisionOverflowError(KernelError, OverflowError, RuntimeError):
    """A value does not fit float16, under a fitted policy."""

    @classmethod
    def of(cls, problem: str, origin: Origin) -> Self:
        """The error at `origin`. `problem` lists the overrides that cure it, if they are known."""
        cure = problem or [origin.module or ("*" if origin.op.startswith("_") else origin.op)]
        error = cls(
            f"a value overflows float16 in {origin}. Use policy.override(fp32={cure}), "
            "or fit the policy again with this input among the samples"
        )
        error.problem, error.origin = problem, origin
        return error


KERNEL_ERRORS: dict[str, type[KernelError]] = {
    "IndexError": OutOfRangeError,
    "ValueError": DivisionError,
    "AssertionError": CheckError,
}
"""Our error for each built-in one that a kernel raises, by its name."""


class AllocationError(TvmcastError, MemoryError, RuntimeError):
    """Memory could not be allocated. PyTorch raises RuntimeError for this."""


class FallbackWarning(UserWarning):
    """An op ran in PyTorch, and not as a TVM kernel."""


class RecompileWarning(UserWarning):
    """One source line has needed many different graphs."""


class PolicyWarning(UserWarning):
    """An override or a rule in a policy matches nothing."""
