"""How much rounding each op would move a model's outputs, from one backward pass.

Roundings are nearly independent. So for a random direction v in the outputs, the variance that a
value adds along v is the sum, over its elements, of (gradient * rounding error) squared. For an
integer tier, that error is taken to be the size of each output's weights, which the tier scales.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from typing import Any

import torch

from tvmcast.compiler.frontends.torch.capture.calling import key_of
from tvmcast.compiler.frontends.torch.capture.exporting import Captured
from tvmcast.compiler.frontends.torch.lowering.origins import op_name
from tvmcast.compiler.precision.measures import magnitude
from tvmcast.passes.transforms.autocast import MASK_THRESHOLD
from tvmcast.runtime.policy import INTEGER_TIERS, Policy

_OUTPUTS_LAST = ("addmm", "matmul", "mm")
_STACKS = ("bmm", "grouped_mm")
_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


class Sensitivity:
    """Sums over samples, by the name of each traced node."""

    def __init__(self, policy: Policy) -> None:
        self._low = None if policy.dtype in INTEGER_TIERS else getattr(torch, policy.dtype)
        self._rounds_all = policy.storage == "activations"
        self.weights = Counter[str]()
        """How many weights each node has as codes."""
        self.squares: dict[str, torch.Tensor] = {}
        """For a product with a weight of its own, the sum of squares of each input channel."""
        self.variances: dict[str, float] = defaultdict(float)
        self.magnitudes: dict[str, float] = defaultdict(float)
        """Each node's largest magnitude: in its result and, if it is low, in its operands."""

    def _rounding(self, node: torch.fx.Node, value: torch.Tensor) -> torch.Tensor:
        if self._low:
            error = (value.to(self._low) - value).float().nan_to_num_(0, 0, 0)
            return error.masked_fill_(value.float() < MASK_THRESHOLD, 0)
        self.weights[node.name] = max(self.weights[node.name], value.numel())
        is_last = op_name(node.target) in (*_OUTPUTS_LAST, *_STACKS)
        depth = [-2] if is_last else list(range(1, value.ndim))
        return value.float().square().mean(depth, keepdim=True).sqrt()

    def _note_channels(self, node: torch.fx.Node, args: Sequence[Any]) -> None:
        x = args[op_name(node.target) == "addmm"].detach()
        squares = x.double().square().reshape(-1, x.shape[-1]).sum(0)
        self.squares[node.name] = self.squares.get(node.name, 0) + squares

    def _watched(self, node: torch.fx.Node, value: Any, is_result: bool = False) -> Any:
        name = node.name
        if not _is_float(value) or (self._low is None and value.ndim < 2):
            return value
        self.magnitudes[name] = max(self.magnitudes[name], magnitude(value) * self._rounds_all)
        error = self._rounding(node, value.detach())
        alias = value if value.requires_grad else value.detach().requires_grad_()
        alias = alias if is_result else alias.view_as(alias)

        def add(gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                self.variances[name] += float((gradient * error).nan_to_num_(0, 0, 0).norm()) ** 2

        alias.register_hook(add)
        return alias

    def measure(
        self, captured: Captured, inputs: Sequence[torch.Tensor], low: Container[str]
    ) -> None:
        """`low` names the nodes that the policy would round."""
        given = {
            **dict(zip(captured.inputs, inputs)),
            **{node: x.tensor for node, x in captured.weights.items()},
        }
        values: dict[torch.fx.Node, Any] = {node: value.detach() for node, value in given.items()}
        variable = set(captured.inputs)
        # Scaling a weight that an embedding shares would store it twice.
        readers = Counter(key_of(x.tensor) for n, x in captured.weights.items() for _ in n.users)
        shared = {node for node, x in captured.weights.items() if readers[key_of(x.tensor)] > 1}
        with torch.enable_grad():
            for node in captured.program.graph.nodes:
                if not variable.isdisjoint(node.all_input_nodes):
                    variable.add(node)
                if node.op != "call_function":
                    values.setdefault(node, node.meta.get("val"))
                    continue

                def operand(source: torch.fx.Node, node: torch.fx.Node = node) -> Any:
                    is_rounded = node.name in low and (self._rounds_all or source not in variable)
                    return self._watched(node, values[source]) if is_rounded else values[source]

                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), operand)
                # With gradients on, an op may give other strides than it did in the trace.
                op = torch.reshape if node.target in _VIEWS else node.target
                values[node] = result = op(*args, **kwargs)
                is_product = op_name(node.target) in ("linear", *_OUTPUTS_LAST)
                if node.name in low and self._low is None and is_product:
                    if node.args[op_name(node.target) == "addmm"] in variable and shared.isdisjoint(
                        node.all_input_nodes
                    ):
                        self._note_channels(node, args)
                elif node.name in low and self._rounds_all:
                    values[node] = self._watched(node, result, is_result=True)
                elif _is_float(result) and self._rounds_all:
                    self.magnitudes[node.name] = max(self.magnitudes[node.name], magnitude(result))
            outputs = [values[node] for node in captured.outputs if node in values]
            outputs = [x for x in outputs if _is_float(x) and x.requires_grad and x.norm() > 0]
            generator = torch.Generator().manual_seed(0)
            directions = [
                torch.randn(x.shape, generator=generator).to(x) / x.detach().norm() for x in outputs
            ]
            if outputs:
                torch.autograd.backward(outputs, directions)
