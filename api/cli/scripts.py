"""`tvmcast exec`, which runs a script as `python` would, with the device as its accelerator."""

import argparse
import sys
from pathlib import Path
from types import ModuleType

import tvmcast


def execute(options: argparse.Namespace) -> int:
    """run a PyTorch script, unedited, with the device as its accelerator"""
    path = Path(options.script[0]).absolute()
    try:
        source = path.read_bytes()
    except OSError as error:
        print("tvmcast: error:", error, file=sys.stderr)
        return 2
    from tvmcast.runtime.device import allocations, cuda_alias

    tvmcast.device(options.target, name=options.name)
    if not options.keep_cuda:
        cuda_alias.apply()
    # runpy would put the old `__main__` back before the script's threads and exit handlers end.
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__, sys.argv = str(path), options.script
    if not sys.flags.safe_path:
        sys.path[0] = str(path.resolve().parent)
    try:
        exec(compile(source, path, "exec"), vars(main))
    except Exception as error:
        frames = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    if not (allocations.max_memory_allocated() or tvmcast.metrics().executions):
        print("tvmcast: warning: the script did not use the device", file=sys.stderr)
    return 0
