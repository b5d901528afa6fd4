"""ONNX's corners: ties, saturation, clamping, deep sums, seeds, defaults, sizes and folders."""

import itertools
import math
from fractions import Fraction

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnx_models import assert_matches, codes, expected, model_of, normal, reloaded

import tvmcast
from tvmcast import onnx_backend
from tvmcast.compiler.frontends.onnx.tracing import reference

HALF = Fraction(1, 2)
SOURCES = {
    "half_pixel": lambda at, old, new: (at + HALF) * old / new - HALF,
    "half_pixel_symmetric": lambda at, old, new: (at + HALF) * old / new - HALF,
    "pytorch_half_pixel": lambda at, old, new: ((at + HALF) * old / new - HALF) * (new > 1),
    "align_corners": lambda at, old, new: Fraction(at * (old - 1), max(new - 1, 1)),
    "asymmetric": lambda at, old, new: Fraction(at * old, new),
    "tf_half_pixel_for_nn": lambda at, old, new: (at + HALF) * old / new,
    "tf_crop_and_resize": lambda at, old, new: (
        (old - 1) * (HALF / 2 + (HALF * at / (new - 1) if new > 1 else HALF / 2))
    ),
}
ROUNDINGS = {
    "round_prefer_floor": lambda x: math.ceil(x - HALF),
    "round_prefer_ceil": lambda x: math.floor(x + HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}


@pytest.mark.parametrize("places", SOURCES)
def test_nearest_resize_breaks_ties_as_exact_arithmetic_does(places):
    nodes = (
        f'{mode} = Resize <coordinate_transformation_mode = "{places}", nearest_mode = "{mode}">'
        '(x, roi, "", sizes)'
        for mode in ROUNDINGS
    )
    outputs = ", ".join(f"int32[m] {mode}" for mode in ROUNDINGS)
    text = (
        f"g (int32[n] x, float[m] like) => ({outputs}) {{ sizes = Shape (like) {' '.join(nodes)} }}"
    )
    compiled = tvmcast.compile(model_of(text, 19, roi=np.float32([0.25, 0.75])))
    for old, new in itertools.permutations(range(1, 48), 2):
        results = compiled(np.arange(old, dtype="int32") + 2**30, np.empty(new, "float32"))
        sources = [SOURCES[places](at, old, new) for at in range(new)]
        for mode, rounded in ROUNDINGS.items():
            exact = np.clip(list(map(rounded, sources)), 0, old - 1) + 2**30
            assert results[mode].tolist() == exact.tolist(), (mode, old, new)


@pytest.mark.parametrize("places", ["asymmetric", "half_pixel"])
@pytest.mark.parametrize("scale", [0.6, 0.75, 1.2, 1.5, 3])
def test_nearest_resize_by_a_scale_picks_onnx_runtimes_pixels(places, scale):
    text = f"""g (float[45] x) => (float[m] y) {{
        y = Resize <coordinate_transformation_mode = "{places}", nearest_mode = "floor"> (x, "", s)
    }}"""
    model = model_of(text, 19, s=np.float32([scale]))
    (theirs,) = expected(model, (x := torch.arange(45.0)).numpy())
    assert reference(model)(x)[0].tolist() == theirs.tolist()


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
def test_resizing_integers_rounds_and_saturates(dtype, mode):
    text = f"""g ({dtype}[3, 8] x) => ({dtype}[6, 16] y) {{
        y = Resize <mode = "{mode}"> (x, "", "", sizes)
    }}"""
    model, x = model_of(text, 19, sizes=[6, 16]), codes(dtype, 3, 8)
    x[0] = np.repeat([np.iinfo(dtype).min, np.iinfo(dtype).max], 4)
    (theirs,) = ReferenceEvaluator(model).run(None, {"x": x})
    np.testing.assert_array_equal(tvmcast.compile(model)(x)[0], theirs, strict=True)


def test_a_backward_slice_clamps_as_the_standard_says():
    bounds = list(itertools.product([-(2**63), -5, -2, 0, 9], [-(2**63), -3, 1], [-1, -2]))
    nodes = " ".join(
        f"{y}{at} = Slice ({x}, s{at}, e{at}, axis, k{at})"
        for y, x in (("y", "x"), ("z", "row"))
        for at in range(len(bounds))
    )
    names = {f"{k}{at}": [n] for at, each in enumerate(bounds) for k, n in zip("sek", each)}
    text = f"""g (int64[n] x) => (int64[a] y, int64[b] z) {{ {nodes}
        y = Concat <axis = 0> ({", ".join(f"y{at}" for at in range(len(bounds)))})
        z = Concat <axis = 0> ({", ".join(f"z{at}" for at in range(len(bounds)))})
    }}"""
    model = model_of(text, axis=[0], row=[4, 5, 6], **names)
    for length in (1, 3, 12):
        ours = reference(model)(x := torch.arange(length))
        assert [y.tolist() for y in ours] == [y.tolist() for y in expected(model, x.numpy())]
    text = "g (float[n] x) => (float[m] y) { y = Slice (x, start, end, axis, step) }"
    model = model_of(text, start=[-5], end=[-(2**63)], axis=[0], step=[-2])
    compiled = tvmcast.compile(model)
    for length in (1, 3, 5, 12):
        assert_matches(compiled, model, normal(length))


DEPTH = 40000
DECODED = "a = DequantizeLinear (x, scale, zero) b = DequantizeLinear (w, scale, zero)"
CODED = "(x, scale, zero, w, scale, zero, step, zero) y = DequantizeLinear (c, step, zero)"


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        (f"{DECODED} y = Gemm <transB = 1> (a, b)", (1, DEPTH)),
        (f"{DECODED} y = Conv (a, b)", (1, DEPTH // 4, 4)),
        (f"v = Transpose (w) c = QLinearMatMul {CODED.replace('w,', 'v,')}", (1, DEPTH)),
        (f"c = QLinearConv {CODED}", (1, DEPTH // 4, 4)),
    ],
    ids=["Gemm", "Conv", "QLinearMatMul", "QLinearConv"],
)
def test_a_quantised_product_may_sum_beyond_int32(nodes, shape):
    x, grid = np.full(shape, 255, "uint8"), {"scale": np.float32(0.01), "zero": np.uint8(5)}
    text = f"g (uint8{list(shape)} x) => (float y) {{ {nodes} }}"
    model = model_of(text, w=x, step=np.float32(2500), **grid)
    np.testing.assert_allclose(tvmcast.compile(model)(x)[0], DEPTH * 2.5 * 2.5, rtol=1e-4)


def test_an_integer_product_is_exact_if_only_its_terms_leave_int32():
    text = "g (uint8[2, 70000] x) => (int32[2, 3] y) { y = MatMulInteger (x, w, zero) }"
    x, w = codes("uint8", 2, 70000) | 0xF0, codes("int8", 70000, 3) & 3 | 124
    (ours,) = tvmcast.compile(model_of(text, w=w, zero=np.uint8(250)))(x)
    np.testing.assert_array_equal(ours, (x.astype("int64") - 250) @ w)


@pytest.mark.parametrize("op", ["InstanceNormalization", "GroupNormalization <num_groups = 2>"])
def test_a_norm_of_one_pixel_gives_its_bias(op):
    text = f"g (float[1, 2, n] x) => (float[1, 2, n] y) {{ y = {op} (x, scale, bias) }}"
    model = model_of(text, 21, scale=normal(2), bias=(bias := normal(2)))
    for pinned in ({}, {"n": 1}):
        (y,) = tvmcast.compile(model, dynamic_shapes=pinned)(normal(1, 2, 1))
        np.testing.assert_array_equal(y.ravel(), bias)


def test_a_seed_gives_a_sequence_of_its_own(tmp_path):
    model = model_of(
        """g (float[n] x) => (float[n] a, float[n] b, float[4000] c, double[4000] d, float[n] e) {
            a = RandomNormalLike <seed = 0.0, mean = 3.0, scale = 2.0> (x)
            b = RandomUniformLike <seed = 1.0, low = 2.0, high = 4.0> (x)
            c = RandomNormal <seed = 0.5, shape = [4000], mean = 3.0, scale = 2.0> ()
            d = RandomUniform <seed = 2.0, shape = [4000], dtype = 11, low = 2.0, high = 4.0> ()
            e = RandomUniformLike (x)
        }"""
    )
    compiled, x = tvmcast.compile(model), normal(4000)
    others = tvmcast.compile(model), reloaded(compiled, tmp_path)
    first, second = compiled(x), compiled(x)
    for other, ours in itertools.product(others, (first, second)):
        assert list(map(np.array_equal, other(x), ours)) == [True] * 4 + [False]
    draws = np.stack([*first[:4], *second[:4]])
    np.testing.assert_allclose(draws.mean(1), 3, atol=0.1)
    np.testing.assert_allclose(draws.std(1), [2, 3**-0.5] * 4, rtol=0.05)
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(8), atol=0.06)


def test_a_seeded_operator_draws_anew_at_each_step_of_a_loop():
    model = model_of(
        """g (int64 count) => (float[t, 2] y) {
            y = Loop (count, "") <body = b (int64 i, bool c) => (bool more, float[2] drawn) {
                more = Identity (c)
                drawn = RandomUniform <seed = 3.0, shape = [2]> ()
            }>
        }"""
    )
    (first,), (second,) = (tvmcast.compile(model)(np.array(3)) for _ in range(2))
    assert np.array_equal(first, second) and len(set(first.flat)) == 6


def test_an_initializer_that_is_an_input_is_a_default(tmp_path):
    text = """g (float[3] w, float[3] x, int64[1] shape) => (float[n] y) {
        product = Mul (x, w)
        y = Tile (product, shape)
    }"""
    model, x, other = model_of(text, w=(w := normal(3)), shape=[1]), normal(3), normal(3)
    compiled = tvmcast.compile(model)
    assert np.array_equal(compiled(x, w=other)[0], x * other)
    assert np.array_equal(compiled(x, shape=np.array([2]))[0], np.tile(x * w, 2))
    assert np.array_equal(compiled(x)[0], x * w)
    with pytest.raises(ValueError, match="'w': expected shape"):
        compiled(x, w=normal(4))
    with pytest.raises(ValueError, match=r"expected 1 \(x\), got 2 \(x, w\)"):
        reloaded(compiled, tmp_path)(x, w=other)
    with pytest.raises(ValueError, match="got 'w' too"):
        tvmcast.numerics(model, (x,), {"w": other})
    taking = tvmcast.compile(model, (x,), {"w": other})
    assert np.array_equal(taking(x)[0], x * w)
    assert np.array_equal(reloaded(taking, tmp_path)(x, w=-other)[0], x * -other)


@pytest.mark.parametrize("names", [["-1"] * 2, ["?"] * 2, [""] * 2, ["None"] * 2, ["n/2", "n*2"]])
def test_sizes_with_no_name_in_common_are_not_tied(names, tmp_path):
    model = model_of("g (float[a, b] x) => (float[b, a] y) { y = Transpose (x) }")
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim, names):
        dim.dim_param = name
    x = normal(2, 5)
    assert np.array_equal(reloaded(tvmcast.compile(model), tmp_path)(x)[0], x.T)


def test_a_pyramid_takes_any_height_and_width_that_its_levels_agree_on(tmp_path):
    model = model_of(
        """g (float[1, 2, h, w] x) => (float[1, n, 2] y) <float[4] twice = {1, 1, 2, 2},
                int64[3] flat = {1, -1, 2}> {
            a = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, taps)
            b = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (a)
            c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b)
            d = Resize (c, "", twice)
            e = Add (b, d)
            f = Resize (e, "", twice)
            g = Add (a, f)
            last = Transpose <perm = [0, 2, 3, 1]> (g)
            y = Reshape (last, flat)
        }""",
        taps=normal(2, 2, 3, 3),
    )
    loaded = reloaded(compiled := tvmcast.compile(model), tmp_path)
    with pytest.raises(tvmcast.TvmcastError, match=r"'/e/Add'.* \[1, 2, 5, 4\], \[1, 2, 4, 4\]"):
        compiled(normal(1, 2, 20, 16))
    for sides in [(16, 16), (24, 64), (31, 40)]:
        assert_matches(loaded, model, normal(1, 2, *sides))
    with pytest.raises(ValueError, match="h = 20"):
        loaded(normal(1, 2, 20, 16))


@pytest.mark.parametrize("shared", [["m.onnx"], ["m.data"], ["m.onnx", "m.data"]], ids=str)
def test_external_data_may_lie_in_any_of_a_hub_caches_blob_folders(tmp_path, shared):
    repository = tmp_path / "models--a--b"
    (folder := repository / "snapshots" / "main" / "onnx").mkdir(parents=True)
    (repository / "blobs").mkdir()
    model = model_of("g () => (float[3] y) { y = Neg (w) }", w=(w := normal(3)))
    onnx.save(
        model, folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0
    )
    for prefix, name in enumerate(["m.onnx", "m.data"]):
        (folder / name).symlink_to((folder / name).rename(blob := repository / "blobs" / name))
        if name in shared:
            (store := tmp_path / "blobs" / f"{prefix:02}").mkdir(parents=True)
            blob.symlink_to(blob.rename(store / name))
    assert np.array_equal(reference(folder / "m.onnx")()[0], -w)
    blob.resolve().rename(tmp_path / "token")
    blob.resolve().symlink_to(tmp_path / "token")
    with pytest.raises(ValueError, match="outside the model's folder"):
        tvmcast.compile(folder / "m.onnx")


def test_the_backend_names_an_option_that_it_does_not_know():
    model, x = model_of("g (float[n] x) => (float[n] y) { y = Neg (x) }"), normal(2)
    prepared = onnx_backend.prepare(model, dynamic_shapes={"n": 2}, rtol=1e-3)
    with pytest.raises(ValueError, match="expected shape"):
        prepared.run(normal(3))
    for call in (
        lambda: onnx_backend.prepare(model, taget="llvm"),
        lambda: onnx_backend.run_node(helper.make_node("Neg", ["x"], ["y"]), [x], taget="llvm"),
        lambda: prepared.run(x, taget="llvm"),
    ):
        with pytest.raises(tvmcast.TvmcastError, match="unknown option 'taget'"):
            call()
