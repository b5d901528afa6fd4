"""Resizing, one axis at a time, and sampling on a grid."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tvmcast.compiler.frontends.onnx.graph import Node
from tvmcast.compiler.frontends.onnx.operators.elementwise import cast, signed, widened
from tvmcast.compiler.frontends.onnx.operators.shapes import along, axis_of, is_number
from tvmcast.compiler.frontends.onnx.operators.table import Setting, converts
from tvmcast.compiler.frontends.torch.sizes import Unsupported

_SHORT_FRACTION = 256
"""A size times a multiple of its inverse is exact in float32, so it can stay symbolic."""
_GRID_CUBIC = -0.75


class _Axis(NamedTuple):
    old: Any
    new: Any
    scale: tuple[Any, Any]
    """As a fraction of sizes, or the file's own float over 1."""
    region: tuple[float, float]

    def unscaled(self, at: Tensor) -> Tensor:
        """Divides by the scale. It rounds only once, so a tie between two pixels stays a tie."""
        top, bottom = self.scale
        quotient = at * _number(bottom) / _number(top)
        # A float32 scale stands for a number like 0.6, and says no more than float32 holds.
        return quotient.float().double() if isinstance(top, float | torch.SymFloat) else quotient


def _number(value: Any) -> Tensor:
    return torch.full((), value, dtype=torch.float64)


def _cropped(at: Tensor, axis: _Axis) -> Tensor:
    (start, end), last, gaps = axis.region, _number(axis.old - 1), _number(axis.new - 1)
    spread = (start * gaps + at * (end - start)) * last / gaps
    return torch.where(gaps > 0, spread, (start + end) / 2 * last).float().double()


def _half_pixel(at: Tensor, axis: _Axis) -> Tensor:
    return axis.unscaled(at + 0.5) - 0.5


_SOURCES: dict[str, Callable[[Tensor, _Axis], Tensor]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda at, axis: (
        axis.unscaled(at - _number(axis.new - 1) / 2) + _number(axis.old - 1) / 2
    ),
    "pytorch_half_pixel": lambda at, axis: _half_pixel(at, axis) * (_number(axis.new) > 1),
    "align_corners": lambda at, axis: torch.where(
        at == 0, 0, at * _number(axis.old - 1) / _number(axis.new - 1)
    ),
    "asymmetric": lambda at, axis: axis.unscaled(at),
    "tf_half_pixel_for_nn": lambda at, axis: axis.unscaled(at + 0.5),
    "tf_crop_and_resize": _cropped,
}
"""Where in the input each element of the result lies."""
_NEAREST: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: (x - 0.5).ceil(),
    "round_prefer_ceil": lambda x: (x + 0.5).floor(),
    "floor": torch.floor,
    "ceil": torch.ceil,
}


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp_min(0)


def _cubic(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((distance - 5) * distance + 8) * distance * a - 4 * a
    return torch.where(distance <= 1, near, torch.where(distance < 2, far, 0))


def _scaled(old: Any, scale: Any) -> Any:
    if isinstance(scale, float) and scale * _SHORT_FRACTION % 1:
        return int(np.float32(int(old)) * np.float32(scale))
    if isinstance(scale, float):
        top, bottom = scale.as_integer_ratio()
        return old * top // bottom
    return math.floor(old * scale)


def _extents(olds: list[Any], scales: Any, sizes: Any, policy: str) -> list[tuple[Any, Any]]:
    """For each axis: its new size, and its scale as a fraction."""
    if not sizes:
        return [(_scaled(old, scale), (scale, 1)) for old, scale in zip(olds, scales, strict=True)]
    ratios = list(zip(sizes, olds, strict=True))
    if policy == "stretch":
        return list(zip(sizes, ratios))
    top, bottom = (min if policy == "not_larger" else max)(ratios, key=lambda x: x[0] / x[1])
    return [((2 * old * top + bottom) // (2 * bottom), (top, bottom)) for old in olds]


def _saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts floats to `dtype`. An integer is the nearest one that it has."""
    if dtype.is_floating_point or dtype is torch.bool:
        return cast(x, dtype)
    limits = torch.iinfo(dtype)
    high = float(limits.max) if limits.bits < 64 else math.nextafter(limits.max, 0)
    return x.round().clamp(float(limits.min), high).long().to(dtype)


@converts(
    "Resize Upsample",
    mode=("nearest", "linear", "cubic"),
    coordinate_transformation_mode=_SOURCES,
    nearest_mode=_NEAREST,
    keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"),
)
def _resize(
    x: Tensor,
    roi: Setting | None = None,
    scales: Setting | None = None,
    sizes: Setting | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    node: Node,
) -> Tensor:
    places = coordinate_transformation_mode
    if node.opset < 11:
        roi, scales, places, nearest_mode = None, scales or roi, "asymmetric", "floor"
    listed = [axis_of(x, axis) for axis in axes or range(x.ndim)]
    extents = _extents([x.shape[at] for at in listed], scales, sizes, keep_aspect_ratio_policy)
    crops = places == "tf_crop_and_resize"
    regions = zip(roi, roi[len(listed) :]) if roi and crops else itertools.repeat((0.0, 1.0))
    kernel = _triangle if mode == "linear" else functools.partial(_cubic, a=cubic_coeff_a)
    wide = widened(x.new_zeros(())).dtype if mode != "nearest" else None
    result = signed(x) if x.is_floating_point() or wide is None else x.to(wide)
    outside = []
    for at, (new, (top, bottom)), region in reversed(list(zip(listed, extents, regions))):
        axis = _Axis(x.shape[at], new, (top, bottom), region)
        is_kept = str(top) == str(bottom) or (is_number(top, 1) and is_number(bottom, 1))
        if is_kept and region == (0.0, 1.0):
            continue
        source = _SOURCES[places](torch.arange(axis.new).double(), axis)
        outside += [along((source < 0) | (source > axis.old - 1), at, x.ndim)] * crops
        if wide is None:
            rounding = "ceil" if node.opset < 11 and top < bottom else nearest_mode
            result = result.index_select(
                at, _NEAREST[rounding](source).long().clamp(0, axis.old - 1)
            )
            continue
        narrowing = min(float(top / bottom), 1.0) if antialias else 1.0
        reach = math.ceil((1 if mode == "linear" else 2) / narrowing)
        taps = [source.floor() + shift for shift in range(1 - reach, reach + 1)]
        weights = [kernel((tap - source).abs() * narrowing) for tap in taps]
        if exclude_outside:
            weights = [w * ((tap >= 0) & (tap < axis.old)) for w, tap in zip(weights, taps)]
        total = functools.reduce(torch.add, weights) if exclude_outside or antialias else 1
        terms = (
            result.index_select(at, tap.long().clamp(0, axis.old - 1))
            * along(cast(w / total, wide), at, x.ndim)
            for tap, w in zip(taps, weights)
        )
        result = functools.reduce(torch.add, terms)
    result = result if wide is None else signed(_saturated(result, x.dtype))
    for each in outside:
        fill = signed(_saturated(_number(extrapolation_value), x.dtype))
        result = torch.where(each, fill, result)
    return cast(result, x.dtype)


def _reflected(place: Tensor, low: Any, high: Any) -> Tensor:
    span = torch.full((), high - low, dtype=place.dtype)
    return torch.where(span == 0, low, high - ((place - low) % (2 * span) - span).abs())


@converts(
    "GridSample",
    mode=("linear", "bilinear", "nearest", "cubic", "bicubic"),
    padding_mode=("zeros", "border", "reflection"),
)
def _grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    if not x.is_floating_point():
        raise Unsupported("it samples a tensor of integers")
    kernel = functools.partial(_cubic, a=_GRID_CUBIC) if "cubic" in mode else _triangle

    def taps(unit: Tensor, size: Any) -> list[tuple[Tensor, Tensor]]:
        """The positions that are read along one axis, each with its weight."""
        source = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        found = [(source.round(), torch.ones_like(source))]
        if mode != "nearest":
            near = [
                source.floor() + shift for shift in (range(-1, 3) if "cubic" in mode else (0, 1))
            ]
            found = [(tap, kernel((tap - source).abs())) for tap in near]
        if padding_mode == "zeros":
            found = [(tap, w * ((tap >= 0) & (tap < size))) for tap, w in found]
        elif padding_mode == "reflection":
            ends = (0, size - 1) if align_corners else (-0.5, size - 0.5)
            found = [(_reflected(tap, *ends), w) for tap, w in found]
        return [(tap.nan_to_num().clamp(0, size - 1).long(), w) for tap, w in found]

    images, batch = x.movedim(1, -1), along(torch.arange(x.shape[0]), 0, grid.ndim - 1)
    terms = []
    for corner in itertools.product(*map(taps, reversed(grid.unbind(-1)), x.shape[2:])):
        positions, weights = zip(*corner)
        weight = functools.reduce(torch.mul, weights)[..., None]
        terms.append(torch.where(weight == 0, 0, images[batch, *positions] * weight))
    return cast(functools.reduce(torch.add, terms).movedim(-1, 1), x.dtype)


@converts("AffineGrid")
def _affine_grid(theta: Tensor, size: Setting, *, align_corners: int = 0) -> Tensor:
    sizes = size[2:]
    grid = theta[:, :, -1].reshape(theta.shape[0], *[1] * len(sizes), len(sizes))
    for at, count in enumerate(sizes):
        steps = torch.arange(count).to(theta.dtype)
        gaps = torch.sym_max(count - 1, 1)
        unit = steps * 2 / gaps - 1 if align_corners else (steps * 2 + 1) / count - 1
        column = theta[:, :, len(sizes) - 1 - at].reshape(-1, *[1] * len(sizes), len(sizes))
        grid = grid + along(unit, at + 1, grid.ndim) * column
    return grid
