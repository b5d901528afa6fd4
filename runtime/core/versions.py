"""Checks the libraries whose private names tvmcast uses, so that another release fails clearly."""

import contextlib
import importlib
import operator
from collections.abc import Iterator

from tvmcast.runtime.errors import VersionError

TESTED = {
    "accelerate": ("1.16",),
    "lightning": ("2.6",),
    "torch": ("2.13", "2.14", "2.15", "2.16"),
    "transformers": ("5.27",),
}
"""The releases that pyproject.toml allows."""


def _error(library: str, problem: str) -> VersionError:
    installed, tested = importlib.import_module(library).__version__, ", ".join(TESTED[library])
    return VersionError(
        f"{problem}. {library} {installed} is installed, and tvmcast supports {tested}: "
        f"pip install '{library}=={TESTED[library][-1]}.*'"
    )


def require_tested(library: str, why: str) -> None:
    """Raises unless the installed release is one of `TESTED`."""
    if ".".join(importlib.import_module(library).__version__.split(".")[:2]) not in TESTED[library]:
        raise _error(library, why)


@contextlib.contextmanager
def private_names(library: str) -> Iterator[None]:
    """Turns a failed import or attribute lookup in the block into a `VersionError`."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise _error(library, f"tvmcast needs a name that {library} lacks: {error}") from error


def require(library: str, owner: object, names: str) -> None:
    """Raises unless `owner` has each of the dotted `names`, which spaces separate."""
    with private_names(library):
        operator.attrgetter(*names.split())(owner)
