"""A layer's second moments, cut down to what a policy can carry: their chief directions."""

import base64

import torch

from tvmcast.runtime.errors import PolicyError

# With many rows for each direction, none of them is one sample's own.
_MOST_DIRECTIONS, _ROWS_FOR_EACH = 16, 16
_LEAST = 1e-3


def summary_of(moments: torch.Tensor, rows: int) -> str:
    """float16 rows as base64: the roots of what is left on the diagonal, and each direction."""
    moments = moments / moments.diagonal().mean()
    rank = min(_MOST_DIRECTIONS, rows // _ROWS_FOR_EACH, len(moments) // 4)
    directions = moments[:0]
    if rank:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            vectors, values, _ = torch.svd_lowrank(moments, 2 * rank, 4)
        directions = (vectors * values.sqrt()).T[:rank]
    rest = (moments.diagonal() - directions.square().sum(0)).clamp(min=0).sqrt()
    return base64.b64encode(torch.cat([rest[None], directions]).half().numpy().data).decode()


def moments_from(summary: str, depth: int, pattern: str) -> torch.Tensor:
    values = torch.frombuffer(bytearray(base64.b64decode(summary)), dtype=torch.float16).float()
    if len(values) % depth:
        raise PolicyError(
            f"the policy's moments for {pattern!r} do not fit its {depth} input channels. It was "
            "fitted to another model"
        )
    rest, directions = values[:depth], values[depth:].view(-1, depth)
    return torch.diag(rest.square().clamp(min=_LEAST)).addmm_(directions.T, directions)
