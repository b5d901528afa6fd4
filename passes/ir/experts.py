"""The ops of mixtures of experts."""

from tvmcast.passes.ir.definition import OpDef

OPS: dict[str, OpDef] = {}
