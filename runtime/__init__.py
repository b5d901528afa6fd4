import sys

if sys.platform != "linux":
    raise ImportError(f"tvmcast runs only on Linux, and this system is {sys.platform!r}")
