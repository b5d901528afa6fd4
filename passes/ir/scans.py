"""The ops of recurrences over a sequence."""

from tvmcast.passes.ir.definition import OpDef

OPS: dict[str, OpDef] = {}
