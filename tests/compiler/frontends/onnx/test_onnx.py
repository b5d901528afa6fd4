"""ONNX models as input, against ONNX Runtime. Each model is a few lines of ONNX's own text."""

import copy
import json
import pickle

import numpy as np
import onnx
import pytest
import torch
from checks import kernels, run_script
from onnx_models import assert_matches, codes, expected, model_of, normal, reloaded

import tvmcast
from tvmcast import onnx_backend
from tvmcast.cli.commands import main

BLOCK = model_of(
    """block (float[batch, length, 8] x, float[batch, 1, 1, length] mask)
        => (float[batch, length, 8] y, int64[2] sizes)
    <float two = {2}, float eps = {1e-5}, float one = {1}, float half = {0.5}, float zero = {0},
     float root = {1.4142135}, int64[1] from = {0}, int64[1] to = {2}, int64[2] heads = {2, -1}> {
        mean = ReduceMean <axes = [-1]> (x)
        centred = Sub (x, mean)
        squares = Pow (centred, two)
        variance = ReduceMean <axes = [-1]> (squares)
        shifted = Add (variance, eps)
        deviation = Sqrt (shifted)
        normed = Div (centred, deviation)
        shape = Shape (x)
        sizes = Slice (shape, from, to)
        split = Concat <axis = 0> (sizes, heads)
        projected = MatMul (normed, first)
        parts = Reshape (projected, split)
        query = Transpose <perm = [0, 2, 1, 3]> (parts)
        key = Transpose <perm = [0, 2, 3, 1]> (parts)
        scores = MatMul (query, key)
        masked = Add (scores, mask)
        soft = Softmax <axis = -1> (masked)
        lost = IsNaN (soft)
        weights = Where (lost, zero, soft)
        mixed = MatMul (weights, query)
        back = Transpose <perm = [0, 2, 1, 3]> (mixed)
        merged = Reshape (back, shape)
        hidden = MatMul (merged, second)
        scaled = Div (hidden, root)
        curve = Erf (scaled)
        gate = Add (curve, one)
        gated = Mul (hidden, gate)
        y = Mul (gated, half)
    }""",
    first=normal(8, 8) / 3,
    second=normal(8, 8) / 3,
)
LAYERS = model_of(
    "layers (float[n, 32] x) => (float[n, 32] y) { h = MatMul (x, a) y = MatMul (h, b) }",
    a=normal(32, 32),
    b=normal(32, 32),
)


@pytest.fixture(scope="module")
def block():
    return tvmcast.compile(BLOCK)


def test_named_sizes_stay_dynamic_with_no_example(block):
    before = tvmcast.metrics().compiles
    for batch, length in [(1, 1), (2, 7), (3, 40)]:
        assert_matches(block, BLOCK, normal(batch, length, 8), normal(batch, 1, 1, length))
    assert tvmcast.metrics().compiles == before
    with pytest.raises(ValueError, match="'mask': expected shape"):
        block(normal(2, 7, 8), normal(2, 1, 1, 6))
    with pytest.raises(ValueError, match="'x': expected dtype float32, got float64"):
        block(np.zeros((2, 7, 8)), normal(2, 1, 1, 7))


def test_layers_that_an_exporter_took_apart_are_found_again(block):
    places = {(op.origin.op, op.origin.module) for op in block.explain().ops}
    assert {("layer_norm", "/normed/Div"), ("gelu", "/y/Mul")} <= places
    assert any(name.startswith("attention") for name in kernels(block))


def test_fused_attention_keeps_the_files_answer_for_masked_rows_and_nan(block):
    x, mask = normal(3, 5, 8), normal(3, 1, 1, 5)
    mask[0], mask[1, ..., 2], x[2, 1, 3] = -np.inf, np.nan, np.inf
    assert_matches(block, BLOCK, x, mask)


def test_inputs_and_results_go_by_name_or_position(block, tmp_path):
    x, mask = normal(2, 3, 8), normal(2, 1, 1, 3)
    y, sizes = block(x, mask)
    for model in (block, reloaded(block, tmp_path), pickle.loads(pickle.dumps(block))):
        results = model(mask=mask, x=x)
        assert list(dict(results)) == ["y", "sizes"] and sizes.tolist() == [2, 3]
        assert np.array_equal(results["y"], y) and np.array_equal(results[1], sizes)
    assert torch.equal(block(torch.tensor(x), torch.tensor(mask))["y"], torch.tensor(y))


def test_policies_and_reports_use_node_names():
    policy = tvmcast.Policy.default("llvm", "int8").override(fp32=["/y/*"])
    explained = tvmcast.compile(LAYERS, precision=policy, dynamic_shapes={"n": 4}).explain()
    assert explained.low_share == 0.5
    report = tvmcast.numerics(LAYERS, (normal(4, 32),), precision=policy)
    assert [(op.origin.module, op.dtype) for op in report.ops] == [
        ("/h/MatMul", "int8"),
        ("/y/MatMul", "float32"),
    ]
    assert 0 < report.error < 0.05


def test_the_command_line_takes_the_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(copy.deepcopy(LAYERS), "m.onnx", save_as_external_data=True, location="m.data")
    np.savez("in.npz", x=(x := normal(4, 32)))
    for line in (
        "fit-policy m.onnx --sample in.npz --max-error 1e-2 -o policy.json",
        "compile m.onnx --policy policy.json --size n=4 -o m.tvmcast",
        "run m.tvmcast in.npz -o out.npz",
    ):
        assert main(line.split()) == 0, capsys.readouterr().err
    (theirs,) = expected(LAYERS, x)
    assert 0 < np.linalg.norm(np.load("out.npz")["y"] - theirs) < 1e-2 * np.linalg.norm(theirs)


def test_an_error_at_run_time_names_the_node_and_the_name_stays_text():
    model = model_of("g (int64[2] i) => (float[2] y) { y = Gather (table, i) }", table=normal(3))
    model.graph.node[0].name = name = '<b>"look up"</b> */ %s {0}'
    compiled = tvmcast.compile(model)
    assert_matches(compiled, model, np.array([-1, 0]))
    with pytest.raises(IndexError) as raised:
        compiled(np.array([0, 3]))
    assert name in str(raised.value) and '<b>"look' not in compiled.explain()._repr_html_()


def test_sizes_that_the_trace_does_not_hold_for_get_their_own():
    model = model_of(
        """g (float[n] x) => (float[m] y) <int64 limit = {30}> {
            n = Size (x)
            long = Greater (n, limit)
            y = If (long) <then_branch = a () => (float[n] r) { r = Neg (x) },
                           else_branch = b () => (float[m] r) { r = Concat <axis = 0> (x, x) }>
        }"""
    )
    compiled = tvmcast.compile(model)
    for length in (4, 31, 50):
        assert_matches(compiled, model, normal(length))


def test_an_input_that_sets_an_axis_specialises_the_build(tmp_path):
    model = model_of("g (float[2, 3] x, int64 axis) => (float[2, 3] y) { y = CumSum (x, axis) }")
    compiled, x = tvmcast.compile(model), normal(2, 3)
    with pytest.raises(ValueError, match="Give example inputs, or call it first"):
        compiled.save(tmp_path / "early.tvmcast")
    for axis in (0, 1, 0):
        assert_matches(compiled, model, x, np.array(axis))
    loaded = reloaded(compiled, tmp_path)
    assert_matches(loaded, model, x, np.array(1))
    assert len(loaded.pieces) == 2
    with pytest.raises(ValueError, match=r"'axis' sets a shape, an axis or a branch.* not for -1"):
        loaded(x, np.array(-1))


def test_sizes_that_depend_on_values_run_from_an_artifact_with_no_onnx_or_torch(tmp_path, capsys):
    model = model_of(
        """g (float[n] x) => (float[k] y, int64[t] steps)
        <float zero = {0}, int64 start = {0}, int64 step = {1}> {
            chosen = Greater (x, zero)
            y = Compress (x, chosen)
            total = ReduceSum <keepdims = 0> (y)
            duration = Cast <to = 7> (total)
            steps = Range (start, duration, step)
        }"""
    )
    loaded = reloaded(tvmcast.compile(model), tmp_path)
    for x in ([-1, -2], [1.5], [3, -1, 4, 1.5, -9, 2.6]):
        assert_matches(loaded, model, np.array(x, "float32"))
    path = str(tmp_path / "model.tvmcast")
    script = f"""
        import sys
        sys.modules["torch"] = sys.modules["onnx"] = None
        import numpy, tvmcast
        print(tvmcast.load({path!r})(numpy.float32([2, -1, 1]))["steps"])
    """
    assert run_script(script) == "[0 1 2]"
    assert main(["inspect", path, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["inputs"][0]["shape"] == ["n"]
    assert main(["bench", path, "--runs", "1"]) == 0
    with pytest.raises(tvmcast.UnsupportedOpError, match="one static graph"):
        tvmcast.numerics(model, (normal(3),))


def test_a_loop_that_ends_by_a_computed_condition_and_branches_on_values(tmp_path):
    model = model_of(
        """g (float[2] x) => (float[2] y, float[t] sums) <bool go = {1}, float limit = {40}> {
            y, sums = Loop ("", go, x) <body = b (int64 i, bool c, float[2] v)
                    => (bool more, float[2] next, float total) {
                total = ReduceSum <keepdims = 0> (v)
                more = Less (total, limit)
                next = If (more) <then_branch = a () => (float[2] r) { r = Add (v, v) },
                                  else_branch = b () => (float[2] r) { r = Sub (v, x) }>
            }>
        }"""
    )
    loaded = reloaded(tvmcast.compile(model), tmp_path)
    for x in ([1, 2], [30, 50]):
        assert_matches(loaded, model, np.array(x, "float32"))


def test_a_scan_takes_any_length_and_direction():
    model = model_of(
        """g (float[2] h, float[2, t] x) => (float[2] last, float[2, t] y) {
            last, y = Scan (h, x) <num_scan_inputs = 1, scan_input_axes = [1],
                scan_input_directions = [1], scan_output_axes = [1],
                body = b (float[2] s, float[2] row) => (float[2] n, float[2] out) {
                    n = Add (s, row)
                    out = Identity (s)
                }>
        }"""
    )
    compiled = tvmcast.compile(model)
    for steps in (1, 6):
        assert_matches(compiled, model, normal(2), normal(2, steps))


@pytest.mark.parametrize("largest", [64, 128])
def test_products_of_bytes_are_exact_on_the_integer_kernel(largest):
    weight = codes("int8", 37, 21).clip(-largest, largest - 1)
    weight[:, 0], weight[:, 1] = largest - 1, -largest
    model = model_of(
        """g (uint8[9, 37] x, uint8 zero) => (int32[9, 21] y) {
            y = MatMulInteger (x, weight, zero, zeros)
        }""",
        weight=weight,
        zeros=(zeros := codes("int8", 21)),
    )
    compiled, x = tvmcast.compile(model), codes("uint8", 9, 37)
    x[0] = 255
    exact = (x.astype("int32") - 7) @ (weight.astype("int32") - zeros)
    np.testing.assert_array_equal(compiled(x, np.uint8(7))["y"], exact, strict=True)
    assert any("integer_gemm" in name for name in kernels(compiled))


def test_a_convolution_between_dequantize_nodes_runs_on_its_codes():
    model = model_of(
        """g (float[1, 3, 6, 7] x) => (float[1, 5, 3, 7] y)
        <float scale = {0.02}, int8 zero = {9}> {
            bytes = QuantizeLinear (x, scale, zero)
            image = DequantizeLinear (bytes, scale, zero)
            taps = DequantizeLinear <axis = 0> (weight, scales)
            y = Conv <pads = [1, 0, 0, 2], strides = [2, 1]> (image, taps, bias)
        }""",
        weight=codes("int8", 5, 3, 3, 3),
        scales=abs(normal(5)) / 100,
        bias=normal(5),
    )
    compiled = tvmcast.compile(model)
    assert_matches(compiled, model, normal(1, 3, 6, 7))
    assert any("integer_gemm" in name for name in kernels(compiled))


def test_local_functions_and_old_opsets():
    model = model_of(
        """g (float[2, 3, 4] x) => (float[2, 2, 4] y) { y = own.Head <slope = 0.3> (x) }
        <domain: "own", opset_import: ["": 7]>
        Head <slope> (x) => (y) {
            cut = Slice <starts = [1], ends = [9], axes = [1]> (x)
            leaky = LeakyRelu <alpha: float = @slope> (cut)
            y = Softmax (leaky)
        }""",
        opset=7,
    )
    assert_matches(tvmcast.compile(model), model, normal(2, 3, 4))


def test_one_error_lists_every_unsupported_node():
    model = model_of(
        """g (float[2, 2] x, bool c) => (float y, float z, string[2, 2] text, float[2, 2] odd) {
            y = Det (x)
            z = If (c) <then_branch = a () => (float inner) { inner = Det (x) },
                        else_branch = b () => (float other) { other = own.Magic (x) }>
            text = Cast <to = 8> (x)
            odd = Relu <unheard_of = 1> (x)
        }"""
    )
    with pytest.raises(tvmcast.UnsupportedOpError, match="5 unsupported nodes") as raised:
        tvmcast.compile(model)
    for part in ("'/y/Det', 'inner'", "own.Magic", "type string", "'unheard_of'", "/odd/Relu"):
        assert part in str(raised.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (BLOCK.SerializeToString()[:900], "damaged or cut short"),
        (b"", "is not an ONNX model"),
        (
            model_of("g () => (float y) { y = Neg (x) }").SerializeToString(),
            "defines the value 'x'",
        ),
        (model_of("g () => (float y) { y = Neg (y) }").SerializeToString(), "depends on itself"),
        (None, "No such file"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named_as_such(tmp_path, content, message):
    if content is not None:
        (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(ValueError, match=f"cannot read .*bad.onnx: .*{message}"):
        tvmcast.compile(tmp_path / "bad.onnx")


def test_external_data_stays_in_the_models_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "outside").write_bytes(bytes(12))
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "short").write_bytes(bytes(5))
    outside = dict.fromkeys(["../outside", str(tmp_path / "outside"), "link"], "outside the model")
    for location, message in {**outside, "absent": "is missing", "short": "cut short"}.items():
        model = model_of("g (float[3] x) => (float[3] y) { y = Add (x, w) }", w=normal(3))
        onnx.external_data_helper.set_external_data(model.graph.initializer[0], location, 0, 12)
        model.graph.initializer[0].ClearField("raw_data")
        (folder / "m.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match=message):
            tvmcast.compile(folder / "m.onnx")
    with pytest.raises(ValueError, match="Give the model's path"):
        tvmcast.compile(model)


def test_the_core_imports_no_onnx():
    script = "import sys, tvmcast._compile, tvmcast._fit_policy; print('onnx' in sys.modules)"
    assert run_script(script) == "False"


def test_the_backend_runs_a_single_node():
    x = normal(3)
    (y,) = onnx_backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [x])
    assert np.array_equal(y, -x) and not onnx_backend.supports_device("CUDA")
