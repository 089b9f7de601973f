"""`profile` on what users pass it. Nothing here depends on how long anything takes."""

import contextlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.runs import run_python

import jax_gradops as jg
from jax_gradops import profiling
from jax_gradops._tools.timeline import Span, Spent, share_out, typical

X, W = jnp.ones((4, 16, 16, 32)), jnp.ones((3, 3, 32, 48))
FLOPS = 2 * 4 * 16 * 16 * W.size


def loss(parameters, x):
    with jax.named_scope("stem"):
        layouts = ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(x, parameters["w"], (1, 1), "SAME", dimension_numbers=layouts)
    return jnp.tanh(y).sum()


def native(report):
    return [row for row in report if row.route == "native"]


def test_rows_agree_with_explain_and_count_the_work():
    arguments = jax.grad(loss, (0, 1)), {"w": W}, X
    with jg.enabled():
        report, steps = jg.profile(*arguments), jg.explain(*arguments)
    assert {(row.layer, row.operation, row.kernel) for row in native(report)} == {
        (step.layer, step.operation, step.kernel) for step in steps
    }
    passes = {row.operation: row for row in report if row.gflops}
    assert {name: row.direction for name, row in passes.items()} == {
        "conv_forward": "forward",
        "conv_input_grad": "backward",
        "conv_weight_grad": "backward",
    }
    for row in passes.values():
        assert row.gflops * row.ms * 1e6 == pytest.approx(FLOPS)
        assert row.gbytes * row.ms * 1e6 == pytest.approx(X.nbytes * 2.5 + W.nbytes)
        assert row.share == pytest.approx(row.ms / report.traced_ms)
    assert list(report) == sorted(report, key=lambda row: -row.ms)
    for part in ("stem", "GFLOP/s", "GB/s", "page faults"):
        assert part in str(report)


def test_without_enable_the_layers_are_xlas():
    report = jg.profile(loss, {"w": W}, X)
    assert "stem" in {row.layer for row in report}
    assert not native(report)
    assert "None of our kernels ran" in str(report)


@pytest.mark.parametrize("form", ["jitted", "compiled", "wrapped"])
def test_donated_arguments_survive(form):
    @partial(jax.jit, donate_argnums=0, static_argnames="padding")
    def step(state, x, padding):
        return {"w": state["w"] + jg.conv(x, state["w"], padding=padding).mean()}

    state = {"w": W + 1}
    if form == "compiled":
        report = jg.profile(step.lower(state, X, padding="SAME").compile(), state, X)
    else:
        report = jg.profile(step if form == "jitted" else partial(step), state, X, padding="SAME")
    assert [(row.operation, row.calls) for row in native(report)] == [("conv_forward", 1)]
    np.testing.assert_array_equal(state["w"], 2)


def test_options_numpy_arrays_and_channels_first():
    x, w = np.ones((4, 32, 16, 16), jnp.bfloat16), np.ones((48, 32, 3, 3), jnp.bfloat16)
    options = {"stride": np.array([1, 1]), "padding": 1, "layout": "NCHW", "precision": "highest"}
    (row,) = native(jg.profile(jg.conv, x, w, **options))
    assert (row.kernel, row.dtype) == ("dense", "bfloat16")
    assert row.gflops * row.ms * 1e6 == pytest.approx(FLOPS)


def test_a_loops_calls_are_counted():
    def repeated(x):
        body = jax.named_scope("cell")(lambda x, _: (jg.avg_pool(x, 3, stride=1, padding=1), None))
        return lax.scan(body, x, length=5)[0]

    (row,) = native(jg.profile(repeated, X))
    assert (row.layer, row.kernel, row.calls, row.gflops) == ("cell", "pool", 5, None)


@pytest.mark.parametrize("switch", [contextlib.nullcontext, jg.enabled])
def test_programs_without_a_convolution(switch):
    with switch():
        report = jg.profile(
            lambda x, key: x @ x.T + jax.random.normal(key), X[0, 0], jax.random.key(0)
        )
        assert {row.route for row in report} == {"xla"}
        assert "page faults" in str(jg.profile(lambda: None))


def test_a_long_report_is_cut():
    def network(x):
        for depth in range(24):
            x = jax.named_scope(f"block_{depth}")(jg.avg_pool)(x, 3, stride=1, padding=1)
        return x

    report = jg.profile(network, X)
    assert (str(report).count("block_"), report.table().count("block_")) == (20, 24)
    assert "and 4 more" in str(report)


def test_what_a_function_updates_in_place_is_computed_but_not_kept():
    def step(state, x):
        state["w"] = state["w"] - jax.grad(lambda w: jg.conv(x, w).sum())(state["w"])

    state = {"w": W}
    assert [row.operation for row in native(jg.profile(step, state, X))] == ["conv_weight_grad"]
    assert state["w"] is W


def test_bad_arguments():
    with pytest.raises(TypeError, match="fn must be a function"):
        jg.profile(X)
    with pytest.raises(TypeError, match="needs real arrays"):
        jg.profile(jnp.sin, jax.ShapeDtypeStruct((2,), jnp.float32))
    with pytest.raises(TypeError, match="pass the jitted function"):
        jg.explain(jax.jit(jnp.sin).lower(X).compile(), X)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(partial(jg.profile, jnp.sin))(X)


ON_A_MESH = """
import jax, jax.numpy as jnp, jax_gradops as jg
mesh = jax.sharding.Mesh(jax.devices(), ("batch",))
x = jax.device_put(jnp.ones((4, 16, 16, 32)), jax.NamedSharding(mesh, jax.P("batch")))
w = jnp.ones((3, 3, 32, 48))
step = jax.jit(lambda x, w: jg.conv(x, w, padding=1, precision="highest"))
assert '/gradops_conv_forward"' in step.lower(x, w).compile().as_text()
(row,) = (row for row in jg.profile(step, x, w) if row.route == "native")
print(row.operation, row.kernel, row.calls, round(row.gflops * row.ms * 1e6))
loss = jax.named_scope("a_long_name_" * 20)(lambda w, b, x: ((step(x, w) + b) ** 2).sum())
report = jg.profile(jax.jit(jax.grad(loss, (0, 1))), w, jnp.ones(48), x)
print({row.operation for row in report if row.category == "communication"})
assert max(map(len, str(report).splitlines())) <= 100 < max(map(len, report.table().splitlines()))
"""


def test_on_a_mesh():
    result = run_python("-c", ON_A_MESH, JAX_NUM_CPU_DEVICES="2")
    assert result.returncode == 0, result.stderr
    assert result.stdout == f"conv_forward dense 2 {FLOPS}\n{{'all-reduce'}}\n"


@pytest.mark.parametrize("switch", [contextlib.nullcontext, jg.enabled])
def test_totals_follow_the_flow_of_data_and_need_no_names(switch, monkeypatch):
    monkeypatch.setattr(profiling, "_SECONDS", 0)
    scope = jax.named_scope  # Only so that the test knows which is which.

    def network(weights, x, key):
        x = scope("a")(lax.conv)(x, weights[0], (1, 1), "SAME").reshape(4, 16, 256)
        q = scope("b")(jnp.matmul)(x.mT, weights[1])
        x = scope("c")(lambda q: jax.nn.softmax(q @ q.mT) @ q)(q)
        x = scope("d")(jnp.matmul)(x, weights[2])  # One member of an ensemble for each example
        return (jnp.tanh(x) * scope("e")(jax.random.uniform)(key, x.shape)).sum()

    def step(weights, x, key):
        gradients = jax.grad(network)(weights, x, key)
        return scope("f")(jax.tree.map)(lambda w, g: w - jnp.sign(g), weights, gradients)

    weights = [jnp.ones(shape) for shape in [(16, 16, 3, 3), (16, 32), (4, 32, 128)]]
    with switch():
        report = jg.profile(step, weights, X[..., :16], jax.random.key(0))
    found = {(row.layer, row.category) for row in report if row.category != "copies"}
    wanted = ["convolutions", "dense layers", "attention", "dense layers", "random numbers"]
    assert found >= {*zip("abcde", wanted, strict=True), ("f", "optimiser")}
    on_scores = {row.category for row in report if row.shape[-2:] == (256, 256)}
    # A product chain keeps its scores to itself.
    assert on_scores - {"copies"} == (set() if switch is jg.enabled else {"attention"})
    for category, layer in (("attention", "c"), ("optimiser", "f"), ("random numbers", "e")):
        assert {own for own, its in found if its == category} <= {layer, ""}
    assert {row.direction for row in report if row.category == "optimiser"} == {"update"}
    assert {row.operation for row in report if row.category == "random numbers"} == {"random_bits"}
    assert not any(row.operation.startswith("gradops") for row in report)
    assert max(map(len, str(report).splitlines())) <= 100


def test_stalls_do_not_change_the_ranking():
    steps = [{"conv": Spent(9, 1), "pool": Spent(1, 1)} for _ in range(5)]
    steps[0]["pool"] = steps[1]["pool"] = steps[3]["pool"] = steps[4]["conv"] = Spent(80, 1)
    assert {own.name: spent.seconds for own, spent in typical(steps, {}).items()} == {
        "conv": 9,
        "pool": 1,
    }


@pytest.mark.parametrize(("ms", "reliable"), [(8, False), (9, True), (12, True), (13, False)])
def test_a_report_says_if_its_rows_do_not_add_up_to_the_step(ms, reliable):
    report = jg.Profile([jg.Timing("", "forward", "add", "xla", None, "float32", (), ms=10)])
    report.ms, report.traced_ms, report.page_faults = ms, ms, 0
    assert report.reliable == reliable == ("UNRELIABLE" not in str(report))


def test_time_goes_to_the_operations_that_hold_a_thread():
    spans = [
        Span("loop", 0, 10, 10, encloses=True),
        Span("parallel", 0, 1, 8),
        Span("a", 2, 6, 6),
        Span("b", 4, 6, 6),
        Span("a", 9, 10, 10),
    ]
    assert share_out(spans) == {"parallel": 4, "a": 4, "b": 1, "loop": 1}


@pytest.mark.parametrize("name", ["blöck", "编码器", "it's", 'a "b"'])
def test_a_layers_name_may_have_any_letters(name):
    conv = jax.named_scope(name)(lambda x, w: jg.conv(x, w))
    rows = jg.profile(conv, jnp.ones((4, 16, 16, 32)), jnp.ones((3, 3, 32, 32)))
    assert [row.layer for row in rows if row.route == "native"] == [name]
