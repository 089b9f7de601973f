"""What the pass must leave alone, where it reaches, and what it costs."""

import re
import sys
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import PartitionSpec as P
from support.compare import assert_equal
from support.devices import exchanges, make_mesh, on_four_devices, place
from support.fusion import conv, errors, fresh, lowered, normal, run_fused, with_vjp
from support.interpreter import in_float64
from support.runs import calls_per_pass, exported, run_counting, run_python

import jax_gradops as jg
from jax_gradops._core import jax_internals
from jax_gradops._ops.loop import code
from jax_gradops._program import pipeline

X, W = normal((8, 16, 16, 16), (3, 3, 16, 16))


def norm(y):
    return (y - y.mean((0, 1, 2))) * lax.rsqrt(y.var((0, 1, 2)) + 1e-5)


def layer(x, w):
    return jax.nn.silu(norm(conv(x, w)))


gradients = jax.grad(lambda x, w: jnp.tanh(layer(x, w)).sum(), (0, 1))


def text_of(function, *arrays, **options):
    return fresh(function).trace(*arrays).lower(**options).as_text()


def test_a_program_without_a_convolution_or_pool_lowers_as_in_stock_jax():
    function = with_vjp(
        lambda x, w: jax.nn.silu(norm(x @ w[0, 0])).astype(jnp.bfloat16) + x[0, 0, 0]
    )
    stock = text_of(function, X, W)
    with jg.enabled():
        assert text_of(function, X, W) == stock


@pytest.mark.parametrize("platforms", [("cuda",), ("tpu",), ("cpu", "tpu")], ids=str)
def test_other_platforms_get_no_pass(platforms):
    texts = []
    for fuse in (True, False):
        with jg.enabled(fuse=fuse), pytest.MonkeyPatch.context() as patch:
            patch.setattr("jax_gradops._backend.route._warn_once", lambda reason: None)
            texts.append(text_of(gradients, X, W, lowering_platforms=platforms))
    assert texts[0] == texts[1]


def test_the_switch_is_part_of_the_cache_key_and_the_innermost_wins():
    function = fresh(gradients)

    def fuses():
        _, runs = run_counting(function, X, W)
        listed = [step for step in jg.explain(gradients, X, W) if step.operation == "fused_loop"]
        assert len(listed) == runs.get("fused_loop/loop", 0)
        assert "conv_forward" in calls_per_pass(runs)
        return bool(listed)

    try:
        jg.enable(fuse=False)
        assert not fuses()
        with jg.enabled():
            assert fuses()
            with jg.enabled(fuse=False):
                assert not fuses()
        jg.enable()
        assert fuses()
    finally:
        jg.disable()


def test_the_command_line_turns_fusion_off(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"from {__name__} import *\nprint('fused_loop' in text_of(gradients, X, W))")
    for options, printed in [([], "True\n"), (["--no-fuse"], "False\n")]:
        result = run_python("-m", "jax_gradops", "run", *options, script)
        assert result.stdout == printed, result.stderr


def test_explain_says_what_was_fused():
    x, w = normal((32, 16, 16, 128), (1, 1, 128, 128))
    with jg.enabled():
        steps = jg.explain(lambda x, w: layer(x, w) @ w[0, 0], x, w)
    assert [step.operation for step in steps] == [
        "conv_forward",
        *["fused_loop"] * 3,
        "conv_forward",
    ]
    assert (steps[3].route, steps[3].kernel, steps[4].kernel) == ("native", "loop", "pointwise")
    assert steps[3].fused == ("sub", "mul", "logistic", "mul")
    assert "loop of sub, mul (2), logistic" in str(steps)


def test_effects_keep_their_order():
    log = []

    def note(name, value):
        record = lambda value: log.append(name) or value  # noqa: E731
        return io_callback(record, jax.typeof(value), value, ordered=True)

    def run(x, w):
        y = conv(x, w)
        first = note("first", jnp.tanh(y).sum((0, 1, 2)))
        note("unused", y[0, 0, 0])
        # A loop that made this with `first` would have to wait for the callbacks in between.
        scale = note("second", w[0, 0, 0])
        return first + note("third", jnp.tanh(y * scale).sum((0, 1, 2)))

    got, runs = run_fused(run, X, W)
    jax.effects_barrier()
    assert (log, runs["fused_loop"]) == (["first", "unused", "second", "third"], 2)
    assert errors(got, fresh(run)(X, W)).max() < 1e-5


def test_barriers_and_metadata_stay():
    def run(x, w):
        y = lax.optimization_barrier(jnp.tanh(conv(x, w)))
        with set_xla_metadata(mark="here"):
            y = jnp.exp(y)
        return jnp.tanh(y)

    text = lowered(run, X, W)
    steps = re.findall(
        r'@gradops_(fused_loop)|stablehlo\.(optimization_barrier)|mark = "(here)"', text
    )
    assert ["".join(step) for step in steps] == [
        "fused_loop",
        "optimization_barrier",
        "here",
        "fused_loop",
    ]


def test_checkpoint_still_recomputes():
    def run(wrap, x, w):
        return with_vjp(lambda x, w: wrap(layer)(wrap(layer)(x, w), w))(x, w)

    plain, once = run_fused(partial(run, lambda f: f), X, W)
    saved, twice = run_fused(partial(run, jax.checkpoint), X, W)
    # XLA may yet find that it need not.
    assert lowered(partial(run, jax.checkpoint), X, W).count("@gradops_conv_forward") == 4
    assert twice["fused_loop"] > once["fused_loop"]
    assert errors(saved, plain).max() < 1e-5


BODIES = {
    "scan": lambda x, w: lax.scan(lambda x, w: (layer(x, w), None), x, jnp.stack([w, w]))[0],
    "cond": lambda x, w: lax.cond(w[0, 0, 0, 0] > 0, layer, lambda x, w: -layer(x, w), x, w),
    "jit with constants": lambda x, w: jax.jit(lambda x, w: layer(x, w) * X[0])(x, w),
    "constants": lambda x, w: layer(x * X, w) * W[0, 0, 0],
}


@pytest.mark.parametrize("name", BODIES)
def test_it_reaches_into_bodies(name):
    function = with_vjp(BODIES[name])
    got, runs = run_fused(function, X, W)
    assert runs["fused_loop"] >= 4
    assert errors(got, in_float64(function, X, W)).max() < 2e-5


def test_it_reaches_into_a_while_loop():
    def run(x, w):
        step = lambda state: (state[0] + 1, layer(state[1], w))  # noqa: E731
        return lax.while_loop(lambda state: state[0] < 2, step, (0, x))[1]

    got, runs = run_fused(run, X, W)
    assert runs["fused_loop"] == 6
    assert errors(got, fresh(run)(X, W)).max() < 1e-5


def test_a_while_loop_may_have_an_ordered_effect_in_its_condition():
    x, w = normal((2, 6, 6, 8), (3, 3, 8, 8))
    seen = []

    def goes_on(state):
        jax.debug.callback(lambda step: seen.append(int(step)), state[0], ordered=True)
        return state[0] < 2

    def descend(w):
        gradient = jax.grad(lambda w: jnp.tanh(conv(jnp.tanh(conv(x, w / 8)), w / 8)).mean())
        return lax.while_loop(goes_on, lambda s: (s[0] + 1, s[1] - gradient(s[1])), (0, w))[1]

    got, runs = run_fused(descend, w)
    assert seen == [0, 1, 2]
    assert "conv_weight_grad" in runs
    assert errors(got, fresh(descend)(w)) < 1e-5


def corner(x, shape):
    return jnp.tanh(x.reshape(shape))[..., :2]


TWINS = {
    "shapes": lambda a, b: (corner(a, (16, 36)), corner(b, (36, 16))),
    "shapes of sums": lambda a, b: (a.sum(-1), b.reshape(2, 36, 8).sum(-1)),
    "types": lambda a, b: [
        (x > jnp.arange(8.0)).astype(dtype) for x, dtype in [(a, "float32"), (b, "bfloat16")]
    ],
}


@pytest.mark.parametrize("after_layers", [False, True])
@pytest.mark.parametrize("name", TWINS)
def test_loops_that_differ_only_in_their_results_are_told_apart(name, after_layers):
    def program(a, b, w):
        y, z = conv(a, w), conv(b, w)
        return TWINS[name](y, z) if after_layers else (TWINS[name](a, b), y, z)

    inputs = [np.round(4 * a) / 8 for a in normal((2, 6, 6, 8), (2, 6, 6, 8), (1, 1, 8, 8))]
    got, runs = run_fused(program, *inputs)
    assert "fused_loop" in runs
    assert (errors(got, fresh(program)(*inputs)) < 1e-6).all()


def test_random_keys_may_be_transposed():
    def program(x, w, key):
        keys = jax.random.split(key, (3, 4)).T
        return conv(x, w), jax.random.key_data(keys[:, None])

    inputs = *normal((2, 6, 6, 8), (1, 1, 8, 8)), jax.random.key(0)
    assert_equal(run_fused(program, *inputs)[0][1], program(*inputs)[1])


def test_a_scan_of_one_step_may_take_keys_and_close_over_one():
    own = jax.random.key(1)

    def noisy(x, key):
        return x + jax.random.normal(key, x.shape), jax.random.key_data(jax.jit(lambda: own)())

    def program(x, w, keys):
        return lax.scan(noisy, conv(x, w), keys)

    inputs = *normal((2, 6, 6, 8), (1, 1, 8, 8)), jax.random.split(own, 1)
    assert errors(run_fused(program, *inputs)[0], fresh(program)(*inputs)).max() < 1e-5


def test_a_users_own_rounding_of_a_window_sum_stays():
    def program(x):
        sums = lax.reduce_window(x, 0.0, lax.add, (1, 3), (1, 1), "VALID")
        return sums.astype(jnp.float16).astype(jnp.float32)

    with jg.enabled():
        assert np.isinf(fresh(program)(np.full((2, 5), 3e4, np.float32))).all()


def test_a_loop_overwrites_only_what_is_dead():
    def run(x, w):
        y = conv(x, w)
        return jnp.tanh(conv(jnp.tanh(y), w)), y, jnp.tanh(x)

    x = jnp.array(X)
    assert lowered(run, x, W).count("stablehlo.output_operand_alias") == 1
    assert errors(run_fused(run, x, W)[0], fresh(run)(X, W)).max() < 1e-4
    assert_equal(x, X)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@on_four_devices
def test_a_sharded_batch_has_whole_statistics_and_is_not_gathered(kind):
    want, mesh = in_float64(gradients, X, W), make_mesh(kind)
    with jg.enabled(), jax.set_mesh(mesh):
        inputs = place(mesh, [X, W], [["data"], []])
        compiled = fresh(gradients).lower(*inputs).compile()
        assert {name for name, _ in exchanges(compiled)} == {"all-reduce"}
        assert errors(compiled(*inputs), want).max() < 2e-5
        assert "fused_loop" in str(jg.explain(gradients, *inputs))

        both = jax.grad(lambda b, x, w: (conv(x, w) + b).astype("float32").sum(), (0, 2))
        halves = [array.astype("bfloat16") for array in (W[0, 0, 0], *inputs)]
        assert (fresh(both)(*halves)[0] == X.size // 16).all()


@on_four_devices
def test_each_device_fuses_inside_shard_map():
    def loss(x, w):
        y = conv(jnp.pad(x, [(0, 0), (1, 1), (0, 0), (0, 0)]), w) + w[0, 0, 0]
        y = jax.nn.relu(y - lax.pmean(y.mean((0, 1, 2)), "data")) @ w[0, 0]
        return lax.pmean(jnp.tanh(y / 64).sum(), "data")

    mesh = make_mesh("Explicit")
    specs = P("data"), P()
    function = jax.shard_map(jax.grad(loss, (0, 1)), mesh=mesh, in_specs=specs, out_specs=specs)
    inputs = place(mesh, [X, W], [["data"], []])
    got, runs = run_fused(function, *inputs)
    assert runs["fused_loop"] >= 4 * 4
    assert errors(got, fresh(function)(*inputs)).max() < 1e-4


def test_an_exported_program_runs_its_loops():
    with jg.enabled():
        function, want = exported(gradients, X, W), fresh(gradients)(X, W)
        batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 16, 16, 16"), "float32")
        symbolic = exported(gradients, batch, W)
    got, runs = run_counting(function, X, W)
    assert runs["fused_loop/loop"] >= 4
    assert_equal(got, want)
    assert errors(symbolic(X, W), want).max() < 2e-5


@pytest.mark.parametrize("kind", ["instructions", "operands", "results"])
def test_programs_beyond_a_loops_limits_are_split(kind):
    def run(x, w):
        y = conv(x, w) / 16
        if kind == "results":
            return [jnp.tanh(y + k) for k in range(2 * code.MOST_RESULTS)]
        for k in range(code.MOST_OPERANDS * 2 if kind == "operands" else code.MOST_INSTRUCTIONS):
            y = y + w.reshape(-1, 16)[k] if kind == "operands" else jnp.tanh(y) * 0.5
        return y

    got, runs = run_fused(run, X[:1], W)
    assert 2 <= runs["fused_loop"] <= 16
    assert errors(got, fresh(run)(X[:1], W)).max() < 1e-5


def test_a_program_deeper_than_pythons_stack():
    def run(x, w):
        x = conv(x, w)
        for _ in range(1200):
            x = x * x.sum((0, 1, 2))
        return x

    assert lowered(run, X, W).count("@gradops_fused_loop") >= 1200


def test_a_mask_that_is_moved_many_times_gives_a_program_in_proportion():
    def run(x, w):
        mask = (x > 0).astype("float32")
        for _ in range(400):
            mask = jnp.roll(mask, 1, 1)
        return conv(x, w) * mask

    text = lowered(run, X, W)
    assert "select" in text or "fused_loop" in text
    assert text.count("concatenate") == 400


def test_a_layer_keeps_one_array_for_the_backward_pass():
    def network(x, weights):
        for w in weights:
            x = layer(x, w)
        return x.sum()

    x, depth = jax.ShapeDtypeStruct((8, 32, 32, 16), "float32"), 12
    with jg.enabled():
        compiled = fresh(jax.grad(network, 1)).lower(x, [W] * depth).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < (depth + 6) * x.size * 4


def test_donated_weights_are_not_copied():
    def step(weights, x):
        def loss(weights):
            return reduce(layer, weights, x).sum()

        return [w - 0.1 * dw for w, dw in zip(weights, jax.grad(loss)(weights), strict=True)]

    with jg.enabled():
        compiled = jax.jit(step, donate_argnums=0).lower([W] * 4, X).compile()
    assert not re.search(r"3,3,16,16\]\S* copy\(", compiled.as_text())
    got = compiled([jnp.array(W) for _ in range(4)], X)
    assert errors(got, in_float64(step, [W] * 4, X)).max() < 1e-4


def test_without_its_hook_enable_warns_once_and_does_not_fuse():
    result = run_python(
        "-Walways::RuntimeWarning",
        "-c",
        f"from {__name__} import *\n"
        "from jax._src.interpreters import mlir\n"
        "stock = mlir.jaxpr_subcomp\n"
        "mlir.jaxpr_subcomp = lambda *arguments, **options: stock(*arguments, **options)\n"
        "jg.enable(), jg.disable(), jg.enable()\n"
        "print(*calls_per_pass(run_counting(fresh(layer), X, W)[1]), len(jg.explain(layer, X, W)))",
    )
    assert result.stdout == "conv_forward 1\n", result.stderr
    assert result.stderr.count("RuntimeWarning: jax_gradops cannot rewrite programs") == 1


def test_a_fault_in_a_rewrite_is_reported_as_ours_and_the_program_runs(monkeypatch):
    monkeypatch.setitem(pipeline.IMPROVING, "biases", lambda graph: {}["a key of ours"])
    with pytest.warns(RuntimeWarning, match="(?s)a fault of its own.*a key of ours") as caught:
        got, runs = run_fused(layer, X, W)
    assert f"jax {jax.__version__}" not in str(caught[0].message)
    assert set(runs) == {"conv_forward"}
    assert errors(got, layer(X, W)) < 1e-5


def test_a_missing_field_of_jaxs_is_reported_as_a_change_in_jax(monkeypatch):
    monkeypatch.setitem(jax_internals._FIELDS, jax.extend.core.JaxprEqn, "a_field_that_has_moved")
    with pytest.warns(RuntimeWarning, match=r"on jax \S+ \(JaxprEqn has no a_field_that_has_moved"):
        assert set(run_fused(layer, X, W)[1]) == {"conv_forward"}


@pytest.mark.skipif(not hasattr(jax.extend.core.Jaxpr, "consts"), reason="jaxprs are still wrapped")
def test_the_legacy_wrapper_of_jaxprs_is_not_needed(monkeypatch):
    def refused(owner):
        def checked(*arguments, **options):
            assert not sys._getframe(1).f_globals["__name__"].startswith("jax_gradops")
            return owner(*arguments, **options)

        return checked

    kind = jax.extend.core.Jaxpr
    monkeypatch.setattr(kind, "jaxpr", property(refused(lambda self: self)), raising=False)
    monkeypatch.setattr(kind, "__init__", refused(kind.__init__))
    function = with_vjp(
        lambda x, w: BODIES["scan"](jnp.pad(x, [(0, 0), (1, 1)] * 2, "wrap")[..., 2:], w)
    )
    assert "fused_loop" in run_fused(function, X, W)[1]
    with jg.enabled(fuse=False):
        assert jg.explain(jg.lax.conv_general_dilated, X, X, (1, 1), "SAME")
        assert fresh(lambda x: x + 1)(1) == 2
