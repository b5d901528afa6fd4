"""If, Loop and Scan as parts of one graph, and cut where their sizes vary, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import assert_matches, model_of, normal, reloaded

import tvmcast
from tvmcast.cli.commands import main


def as_artifact(model, folder, kind):
    loaded = reloaded(tvmcast.compile(model), folder)
    assert loaded.manifest["kind"] == kind
    return loaded


def test_branches_in_a_loop_with_weights_are_one_graph(tmp_path):
    model = model_of(
        """g (float[n, 4] x, int64 count, bool go) => (float[n, 4] y) <float limit = {3}> {
            y = Loop (count, go, x) <body = b (int64 i, bool c, float[n, 4] v)
                    => (bool more, float[n, 4] next) {
                size = ReduceMax <keepdims = 0> (v)
                more = Less (size, limit)
                next = If (more) <
                    then_branch = a () => (float[n, 4] r) {
                        p = MatMul (v, w)
                        step = Cast <to = 1> (i)
                        r = Add (p, step)
                    },
                    else_branch = b () => (float[n, 4] r) { r = Sub (v, x) }>
            }>
        }""",
        w=normal(4, 4) / 3,
    )
    loaded = as_artifact(model, tmp_path, "model")
    assert loaded.pieces == [loaded]
    for rows, count, go in ((3, 2, True), (1, 50, True), (2, 0, True), (5, 4, False)):
        assert_matches(loaded, model, normal(rows, 4), np.array(count), np.array(go))


def test_a_scan_is_one_graph_for_every_length(tmp_path):
    model = model_of(
        """g (float[n] h, float[t, n] x) => (float[n] last, float[t, n] y) {
            last, y = Scan (h, x) <num_scan_inputs = 1,
                body = b (float[n] s, float[n] row) => (float[n] next, float[n] out) {
                    next = Add (s, row)
                    out = Mul (s, row)
                }>
        }"""
    )
    loaded = as_artifact(model, tmp_path, "model")
    for steps, width in ((1, 2), (1500, 1), (4, 5)):
        assert_matches(loaded, model, normal(width), normal(steps, width))
    last, stacked = loaded(start := normal(3), normal(0, 3))
    assert np.array_equal(last, start) and stacked.shape == (0, 3)


def test_a_recurrent_layer_with_lengths_is_a_loop(tmp_path):
    model = model_of(
        """g (float[t, n, 3] x, int32[n] lengths) => (float[t, 2, n, 4] y, float[2, n, 4] last) {
            y, last = GRU <hidden_size = 4, direction = "bidirectional"> (x, w, r, b, lengths)
        }""",
        w=normal(2, 12, 3),
        r=normal(2, 12, 4) / 2,
        b=normal(2, 24),
    )
    loaded = as_artifact(model, tmp_path, "model")
    for lengths in ([5, 2, 1], [1100, 7]):
        assert_matches(
            loaded, model, normal(max(lengths), len(lengths), 3), np.array(lengths, "int32")
        )


@pytest.mark.parametrize("otherwise", ["Concat <axis = 0> (x, x)", "Add (x, fixed)"])
def test_a_branch_whose_sizes_differ_is_cut_at_its_condition(otherwise, tmp_path):
    model = model_of(
        f"""g (float[n] x, bool c) => (float[m] y) {{
            y = If (c) <then_branch = a () => (float[m] r) {{ r = Neg (x) }},
                        else_branch = b () => (float[m] r) {{ r = {otherwise} }}>
        }}""",
        fixed=normal(23),
    )
    loaded = as_artifact(model, tmp_path, "pieces")
    for length, condition in ((4, True), (23, False)):
        assert_matches(loaded, model, normal(length), np.array(condition))


def test_a_loop_whose_state_grows_runs_between_pieces(tmp_path):
    model = model_of(
        """g (float[2] x, int64 count) => (float[m] y) {
            y = Loop (count, "", x) <body = b (int64 i, bool c, float[k] v)
                    => (bool more, float[l] next) {
                more = Identity (c)
                next = Concat <axis = 0> (v, x)
            }>
        }"""
    )
    loaded = as_artifact(model, tmp_path, "pieces")
    for count in (0, 4):
        assert_matches(loaded, model, normal(2), np.array(count))


def test_a_seeded_operator_goes_on_from_round_to_round():
    model = model_of(
        """g (float[2] x, int64 count) => (float[2] y) {
            y = Loop (count, "", x) <body = b (int64 i, bool c, float[2] v)
                    => (bool more, float[2] next) {
                more = Identity (c)
                next = RandomUniform <seed = 3.0, shape = [2]> ()
            }>
        }"""
    )
    at_once, in_turn = tvmcast.compile(model), tvmcast.compile(model)
    first, second = (in_turn(normal(2), np.array(1))[0] for _ in range(2))
    assert np.array_equal(at_once(normal(2), np.array(2))[0], second) and (first != second).all()


@pytest.mark.parametrize("otherwise", ["Concat <axis = 0> (x, x)", "Neg (x)"], ids=["cut", "whole"])
def test_every_report_works_on_a_file(otherwise, tmp_path):
    model = model_of(
        f"""g (float[3, 4] x, bool flag) => (float[n, 4] y) {{
            chosen = If (flag) <then_branch = a () => (float[n, 4] r) {{ r = Relu (x) }},
                else_branch = b () => (float[n, 4] r) {{ r = {otherwise} }}>
            y = MatMul (chosen, w)
        }}""",
        w=normal(4, 4),
    )
    compiled = tvmcast.compile(model)
    for piece in compiled.pieces:
        assert all(x._repr_html_() for x in (piece.graph(), piece.explain(), piece.passes()))
    assert compiled.profile(normal(3, 4), np.array(True)).limits
    compiled.save(path := tmp_path / "model.tvmcast")
    assert main(["inspect", str(path), "--graph", str(tmp_path / "model.svg")]) == 0
    assert "matmul" in (tmp_path / "model.svg").read_text().lower()
