"""`enable()`: what it reaches, what it leaves to XLA, and how it switches."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import jax.scipy.signal
import numpy as np
import pytest
from jax import lax
from jax._src.interpreters import mlir as private_mlir
from jax.interpreters import ad, batching
from support.backends import cuda_kernels, emulator, using_backend, using_isa
from support.compare import assert_equal, weighted_sum
from support.inputs import arrays
from support.lax_cases import at_any_size, xla_operations
from support.runs import calls_per_pass, exported, run_counting, run_on, run_python

import jax_gradops as jg
from jax_gradops import _cpu
from jax_gradops.__main__ import main
from jax_gradops._backend.backends import Cuda
from jax_gradops._backend.cuda_defaults import trying_stencils
from jax_gradops._dropin import thresholds

NHWC = ("NHWC", "HWIO", "NHWC")
X, W = arrays((8, 12, 12, 8), (3, 3, 8, 8))
ALL_PASSES = {
    *("conv_forward", "conv_input_grad", "conv_weight_grad"),
    *("max_pool", "max_pool_scatter", "avg_pool", "avg_pool_grad"),
}


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    jg.disable()


def conv(x, w, stride=1, numbers=NHWC, groups=1):
    return lax.conv_general_dilated(x, w, (stride, stride), "SAME", None, None, numbers, groups)


def block(x, w):
    y = lax.reduce_window(conv(x, w), -np.inf, lax.max, (1, 3, 3, 1), (1, 1, 1, 1), "SAME")
    return lax.reduce_window(y, 0.0, lax.add, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def with_gradients(function):
    return jax.value_and_grad(lambda x, w: weighted_sum(function(x, w)), (0, 1))


def in_scan(x, w):
    return lax.scan(lambda w, x: (-w, block(x, w)), w, jnp.stack([x, -x]))[1]


def in_while_loop(x, w):
    def step(state):
        count, (_, (x, w)) = state
        return count + 1, jax.tree.map(jnp.sign, with_gradients(block)(x, w))

    return lax.while_loop(lambda state: state[0] < 2, step, (0, (0.0, (x, w))))


custom_jvp = jax.custom_jvp(block)
custom_jvp.defjvp(lambda primals, tangents: jax.jvp(block, primals, tangents))
custom_vjp = jax.custom_vjp(block)
custom_vjp.defvjp(lambda *a: (block(*a), a), lambda a, dy: jax.vjp(block, *a)[1](dy))


def in_shard_map(x, w):
    mesh, batch = jax.sharding.Mesh(jax.devices()[:1], "batch"), jax.P("batch")
    return jax.shard_map(block, mesh=mesh, in_specs=(batch, jax.P()), out_specs=batch)(x, w)


PROGRAMS = {
    "jit": with_gradients(jax.jit(block)),
    "vmap": with_gradients(lambda x, w: jax.vmap(block, (1, None))(jnp.stack([x, -x], 1), w)),
    "scan": with_gradients(in_scan),
    "while_loop": in_while_loop,
    "cond": with_gradients(lambda x, w: lax.cond(x.max() > 0, block, lambda *a: -block(*a), x, w)),
    "checkpoint": with_gradients(jax.checkpoint(block)),
    "custom_jvp": with_gradients(custom_jvp),
    "custom_vjp": with_gradients(custom_vjp),
    "shard_map": with_gradients(in_shard_map),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_pass_gets_a_kernel_inside(name):
    function = jax.jit(PROGRAMS[name])
    want = run_on("xla", [], function, X, W)
    assert {step.route for step in jg.explain(function, X, W)} == {"xla"}
    with at_any_size():
        assert not xla_operations(function.lower(X, W))
        assert {step.route for step in jg.explain(function, X, W)} == {"native"}
        assert_equal(run_on("native", ALL_PASSES, function, X, W), want)


def test_checkpoint_policies_still_know_a_convolution():
    saving = jax.checkpoint(lambda *a: conv(*a) ** 2, policy=jax.checkpoint_policies.dots_saveable)
    with at_any_size():
        _, runs = run_counting(jax.jit(with_gradients(saving)), X, W)
    assert calls_per_pass(runs)["conv_forward"] == 1


def test_eager_calls_get_kernels():
    want = with_gradients(block)(X, W)
    with at_any_size():
        assert_equal(run_on("native", ALL_PASSES, with_gradients(block), X, W), want)
        with jax.disable_jit():
            assert_equal(run_on("native", ALL_PASSES, with_gradients(block), X, W), want)


def test_derivatives_traced_earlier_get_kernels():
    def derivatives(x, w):
        return with_gradients(block)(x, w), jax.jvp(block, (x, w), (-x, w))

    traced = jax.make_jaxpr(derivatives)(X, W)
    assert "select_and_scatter_add" in str(traced)
    assert "select_and_gather_add" in str(traced)
    function = jax.jit(jax.extend.core.jaxpr_as_fun(traced))
    want = function(X, W)
    with at_any_size():
        assert not xla_operations(function.lower(X, W))
        assert_equal(function(X, W), want)


def test_a_gradient_takes_each_pass_once_and_explain_names_its_kernel(monkeypatch):
    monkeypatch.setattr(thresholds, "compare_cpu_times", lambda *_: None)
    with jg.enabled():
        _, runs = run_counting(jax.jit(with_gradients(block)), X, W)
        steps = jg.explain(with_gradients(block), X, W)
    assert calls_per_pass(runs) == dict.fromkeys(ALL_PASSES, 1)
    assert {f"{s.operation.removesuffix('_winners')}/{s.kernel}" for s in steps} == set(runs)
    assert all("not enabled" in step.reason for step in jg.explain(with_gradients(block), X, W))


@pytest.mark.parametrize("groups", [1, 2, 8])
@pytest.mark.parametrize(
    "axes", [(0, None), (None, 0), (0, 0)], ids=["examples", "weights", "both"]
)
def test_mapped_gradients_are_one_call_for_each_pass(axes, groups):
    function = jax.jit(jax.vmap(with_gradients(partial(conv, stride=2, groups=groups)), axes))
    x, w = (
        a if axis is None else np.stack([a, -a, a + 1])
        for a, axis in zip((X, W[:, :, : 8 // groups]), axes, strict=True)
    )
    want = function(x, w)
    with at_any_size():
        got, runs = run_counting(function, x, w)
    assert_equal(got, want)
    assert calls_per_pass(runs) == {name: 1 for name in ALL_PASSES if name.startswith("conv")}


def test_per_example_gradients_folded_into_groups_become_problems():
    gradient = jax.grad(lambda w, x: (conv(x[None], w) ** 2).sum())
    traced = jax.make_jaxpr(jax.vmap(gradient, (None, 0)))(W, X)
    assert f"feature_group_count={len(X)}" in str(traced)
    with at_any_size():
        _, step = jg.explain(jax.extend.core.jaxpr_as_fun(traced), W, X)
    assert (step.operation, step.shapes) == ("conv_weight_grad", ((8, 1, 12, 12, 8),) * 2)


def moves(function, *shapes):
    """The steps of the optimised program that only move an array of more than 100 elements."""
    with at_any_size():
        lowered = jax.jit(function).lower(*(jax.ShapeDtypeStruct(s, "float32") for s in shapes))
    assert not xla_operations(lowered)
    found = re.findall(
        r"f32\[([\d,]+)\]\S* (transpose|reverse|pad|copy)\(", lowered.compile().as_text()
    )
    return [(shape, step) for shape, step in found if np.prod(np.int64(shape.split(","))) > 100]


def all_passes(function):
    def passes(*operands):
        y, pull_back = jax.vjp(function, *operands)
        return y, pull_back(y)

    return passes


@pytest.mark.parametrize(("groups", "stride"), [(1, 1), (1, 2), (2, 1), (8, 2)])
@pytest.mark.parametrize(
    ("data", "weights"), [("NHWC", "HWIO"), ("NCHW", "OIHW"), ("NCHW", "HWIO")]
)
def test_no_array_is_moved_around_a_convolution(data, weights, groups, stride):
    sizes = {"N": 4, "H": 24, "W": 24, "C": 8}, {"H": 3, "W": 3, "I": 8 // groups, "O": 8}
    x, w = ([size[a] for a in axes] for size, axes in zip(sizes, (data, weights), strict=True))
    passes = all_passes(partial(conv, stride=stride, numbers=(data, weights, data), groups=groups))
    assert not moves(passes, x, w)
    written_by_jax = jax.make_jaxpr(passes)(np.float32(np.ones(x)), np.float32(np.ones(w)))
    assert not moves(jax.extend.core.jaxpr_as_fun(written_by_jax), x, w)
    assert not moves(jax.vmap(passes, (0, None)), [3, *x], w)
    assert not moves(jax.vmap(passes), [3, *x], [3, *w])


def test_no_array_is_moved_around_a_pool_or_a_transposed_convolution():
    def transposed(x, w):
        return lax.conv_transpose(x, w, (2, 2), "SAME", transpose_kernel=True)

    assert not moves(all_passes(block), X.shape, W.shape)
    assert not moves(all_passes(transposed), X.shape, W.shape)


def window_sum(x, window, stride=None):
    return lax.reduce_window(x, 0.0, lax.add, window, stride)


LEFT_TO_XLA = {
    "tiny convolution": (lambda: conv(X[:1, :2, :2, :3], W[:, :, :3, :3]), "so small"),
    "tiny pool": (lambda: window_sum(X[:1, :3], (1, 2, 2, 1)), "so small"),
    "short convolve": (lambda: jnp.convolve(X.ravel()[:50], W.ravel()[:5]), "so small"),
    "convolve in a loop": (
        lambda: lax.map(partial(jnp.convolve, X.ravel()), W.reshape(-1, 8)[:2]),
        "XLA is faster",
    ),
    "convolve2d in a branch": (
        lambda: lax.cond(
            jnp.sum(W) > 0,
            lambda x: jax.scipy.signal.convolve2d(x, W[..., 0, 0], "same"),
            jnp.negative,
            jnp.ones((80, 80)),
        ),
        "a branch",
    ),
    "pairs": (
        lambda: lax.reduce_window(jnp.ones((200_000, 8)), -np.inf, lax.max, (1, 2), (1, 2)),
        "this shape",
    ),
    "template": (
        lambda: lax.conv(jnp.ones((1, 3, 130, 130)), jnp.ones((1, 3, 128, 128)), (1, 1), "VALID"),
        "this shape",
    ),
    "cumulative": (
        lambda: lax.reduce_window(
            X, 0.0, lax.add, (1, 12, 1, 1), None, [(0, 0), (11, 0), (0, 0), (0, 0)]
        ),
        "cumulative",
    ),
    "resampling": (
        lambda: lax.conv_general_dilated(
            X.reshape(1, 1, -1), W.reshape(1, 1, -1), (7,), [(8, 8)], (10,)
        ),
        "store the zeros",
    ),
    "min pool": (
        lambda: lax.reduce_window(jnp.ones((2, 500, 500)), np.inf, lax.min, *[(1, 4, 4)] * 2),
        "this shape",
    ),
    "one row of a large product": (
        lambda: conv(jnp.ones((1, 1, 1, 1024)), jnp.ones((1, 1, 1024, 1024))),
        "this shape",
    ),
    "a seed through large transposed weights": (
        lambda: lax.conv_transpose(
            jnp.ones((1, 1, 1, 100)), jnp.ones((4, 4, 100, 256)), (1, 1), "VALID"
        ),
        "this shape",
    ),
    "colour matrix": (
        lambda: conv(jnp.ones((1, 512, 512, 3)), jnp.ones((1, 1, 3, 3))),
        "this shape",
    ),
    "moving sum": (lambda: window_sum(jnp.ones(100_000), (5,)), "this shape"),
}


@pytest.mark.parametrize("name", LEFT_TO_XLA)
def test_what_xla_does_faster_is_exactly_stock(name):
    function, reason = LEFT_TO_XLA[name]
    stock = jax.jit(function).lower().as_text()
    # Every machine has these vectors.
    with using_isa(_cpu.isas()[-1]), jg.enabled():
        assert jax.jit(function).lower().as_text() == stock
        (step,) = jg.explain(function)
    assert reason in step.reason


def test_estimates_for_a_cpu_do_not_decide_for_a_gpu(monkeypatch):
    monkeypatch.setattr(thresholds, "compare_cpu_times", lambda *_: "XLA is faster")

    def function():
        return conv(X[:1, :4, :4, :4], W[:, :, :1, :4], groups=4, stride=2)

    with using_backend("cuda", Cuda(emulator())), jg.enabled(), trying_stencils(True):
        assert [step.route for step in jg.explain_for("cpu", function)] == ["xla"]
        assert [step.kernel for step in jg.explain_for("cuda", function)] == ["depthwise_stencil"]


def test_the_estimates_know_every_instruction_sets_vectors():
    for isa in _cpu.isas():
        with using_isa(isa):
            assert _cpu.vector_bytes() == {"avx2": 32, "avx512": 64}.get(
                isa.removesuffix("bf16"), 16
            )
            if "avx" in isa:
                layer = jax.jit(partial(conv, groups=32))
                with jg.enabled():
                    steps = jg.explain(layer, jnp.ones((4, 56, 56, 128)), jnp.ones((3, 3, 4, 128)))
                assert [step.route for step in steps] == ["native"], isa


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_half_type_sum_left_to_xla_is_still_rounded_once(dtype, monkeypatch):
    monkeypatch.setattr(thresholds, "compare_cpu_times", lambda *_: "XLA is faster")

    def passes(x):
        y, pull_back = jax.vjp(partial(window_sum, window=(4000,), stride=(4000,)), x)
        return y, *pull_back(y)

    forward = jax.jit(partial(window_sum, window=(4000,), stride=(4000,)))
    x = np.ones(4000 * 16, dtype)
    with jg.enabled():
        assert_equal(run_on("xla", [], forward, x), np.full(16, 4000, dtype))
        assert_equal(jax.jit(passes)(x), (np.full(16, 4000, dtype), 4000 * x), dtype)


def test_a_layer_that_is_mostly_padding_runs_as_an_input_gradient():
    x, w = arrays((256, 1, 1, 100), (4, 4, 100, 24))
    function = jax.jit(lambda x, w: lax.conv_transpose(x, w, (1, 1), "VALID"))
    want = function(x, w)
    with jg.enabled():
        got, runs = run_counting(function, x, w)
    assert_equal(got, want)
    assert calls_per_pass(runs) == {"conv_input_grad": 1}


def test_no_kernel_runs_on_the_zeros_of_a_gradient_left_to_xla():
    shape, window = (512, 1, 4, 4, 16), (1, 2, 2, 1)
    gradient = jax.vmap(jax.grad(lambda x: window_sum(x, window, window).sum()))
    with jg.enabled():
        assert_equal(run_on("xla", [], jax.jit(gradient), jnp.zeros(shape)), jnp.ones(shape))


@pytest.mark.parametrize(("channels", "width"), [(104, 8), (160, 16)])
def test_regnets_grouped_layers_get_kernels(channels, width):
    x, w = jnp.ones((8, 28, 28, channels)), jnp.ones((3, 3, width, channels))
    options = {"dimension_numbers": NHWC, "feature_group_count": channels // width}
    with jg.enabled():
        steps = jg.explain(
            lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", **options), x, w
        )
    assert [step.route for step in steps] == ["native"]


def test_a_filter_of_one_channel_gets_a_kernel_outside_control_flow():
    passes = jax.jit(all_passes(jnp.convolve))
    x, w = X.ravel(), W.ravel()[:8]
    want = passes(x, w)
    with jg.enabled():
        got, runs = run_counting(passes, x, w)
    assert_equal(got, want)
    assert sum(runs.values()) == 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_cumulative_operations_are_exactly_stock(dtype):
    function = jax.jit(lambda x: (x.cumsum(1), lax.cummax(x, 2, True), lax.cummin(x, 0)))
    stock = function.lower(X.astype(dtype)).as_text()
    with jg.enabled():
        assert function.lower(X.astype(dtype)).as_text() == stock


def test_the_xla_route_of_an_operator_stays_with_xla():
    def function(x, w):
        same = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, NHWC, precision="default")
        return same, jg.conv(-x, w, padding="SAME", implementation="xla")

    with jg.enabled():
        assert xla_operations(jax.jit(function).lower(X, W)) == ["convolution"]
        pool = jax.grad(lambda x: jg.avg_pool(x, 2, implementation="xla").sum())
        run_on("xla", [], pool, X)


def test_other_platforms_are_exactly_stock():
    def lowered(*platforms):
        return jax.jit(lambda x, w: block(x, w)).trace(X, W).lower(lowering_platforms=platforms)

    stock = lowered("tpu").as_text()
    with at_any_size():
        assert lowered("tpu").as_text() == stock
        assert "@gradops_conv_forward" in lowered("cpu", "tpu").as_text()
        assert len(xla_operations(lowered("cpu", "tpu"))) == 3
        assert all("platform tpu" in step.reason for step in jg.explain_for("tpu", block, X, W))


def test_cuda_kernels_take_only_what_they_get_by_default():
    def function(x, w):
        return conv(block(x, w), w[:, :, :1], groups=8, stride=2)

    want = function(X, W)
    with cuda_kernels(), jg.enabled(), trying_stencils(True):
        got, runs = run_counting(jax.jit(function), X, W)
    assert_equal(got, want)
    assert runs["conv_forward/depthwise_stencil"] == 1


def test_export_with_a_symbolic_batch():
    (batch,) = jax.export.symbolic_shape("batch")
    types = jax.ShapeDtypeStruct((batch, *X.shape[1:]), "float32"), jax.typeof(W)
    with jg.enabled():
        function = exported(all_passes(block), *types)
    signs = np.sign(X), np.sign(W)
    assert_equal(run_on("native", ALL_PASSES, function, *signs), all_passes(block)(*signs))


def uses_kernels(function):
    return bool(run_counting(function, X, W)[1])


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_compiled_function_follows_the_switch(wrap):
    function = wrap(conv)
    for _ in range(2):
        assert not uses_kernels(function)
        jg.enable()
        jg.enable()
        assert uses_kernels(function)
        jg.disable()
        assert not uses_kernels(function)
        with jg.enabled():
            with jg.enabled():
                assert uses_kernels(function)
            assert uses_kernels(function)


def test_enable_reaches_every_thread_and_a_block_only_its_own():
    def in_another_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(uses_kernels, jax.jit(lambda x, w: conv(x, w))).result()

    with jg.enabled():
        assert not in_another_thread()
        jg.enable()
    assert in_another_thread()


def jax_rules():
    tables = private_mlir._platform_specific_lowerings
    return (
        {platform: dict(table) for platform, table in tables.items() if table},
        dict(private_mlir._lowerings),
        dict(ad.primitive_jvps),
        dict(batching.fancy_primitive_batchers),
    )


def test_disabling_restores_stock_jax_exactly():
    def program():
        return jax.jit(with_gradients(block)).lower(X, W).as_text()

    stock = program(), jax_rules()
    jg.enable()
    assert program() != stock[0]
    jg.disable()
    jg.disable()
    assert (program(), jax_rules()) == stock
    with pytest.raises(ZeroDivisionError), jg.enabled():
        raise ZeroDivisionError
    assert (program(), jax_rules()) == stock


@pytest.mark.parametrize(
    ("module", "name"),
    [(private_mlir, "_platform_specific_lowerings"), (batching, "fancy_primitive_batchers")],
)
def test_moved_private_api_is_a_clear_error_that_changes_nothing(module, name, monkeypatch):
    stock = jax_rules()
    with monkeypatch.context() as patch:
        patch.delattr(module, name)
        with pytest.raises(RuntimeError, match=f"cannot be enabled on jax .*{name}"):
            jg.enable()
    assert jax_rules() == stock
    assert not uses_kernels(conv)
    assert uses_kernels(jg.conv)


SCRIPT = """
import sys, jax
from jax import lax
from neighbour import SIZE
# Fails if the command has started JAX's backends.
jax.config.update("jax_num_cpu_devices", 2)
x = jax.numpy.ones((SIZE,) * 4)
program = jax.jit(lambda x: lax.conv(x, x, (1, 1), "SAME")).lower(x).as_text()
print(__name__, sys.argv[1:], "gradops" in program)
sys.exit(3)
"""


@pytest.mark.parametrize("as_module", [False, True])
def test_the_run_command(tmp_path, monkeypatch, as_module):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").write_text("SIZE = 8")
    if as_module:
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    script = ["-m", "train"] if as_module else [str(tmp_path / "train.py")]
    result = run_python("-m", "jax_gradops", "run", *script, "-h", "--", "-m", "a b")
    assert result.stdout == "__main__ ['-h', '--', '-m', 'a b'] True\n", result.stderr
    assert result.returncode == 3


@pytest.mark.parametrize(("line", "message"), [([], "name the script"), (["none.py"], "none.py")])
def test_the_run_command_needs_a_script(line, message, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["jax_gradops", "run", *line])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert message in capsys.readouterr().err


CACHED = """
import sys, jax, numpy as np
from jax import lax, monitoring
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hits = []
monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
x = np.ones((8,) * 4, "float32")
function = jax.jit(lambda x: lax.conv(x, x, (1, 1), "SAME"))
stock = function.lower(x).as_text()

import jax_gradops as jg
from support.runs import run_counting
jax.clear_caches()
assert function.lower(x).as_text() == stock, "importing changed the program"
for switch in (jg.disable, jg.enable) * 2:
    switch()
    jax.clear_caches()
    hits.clear()
    print(bool(run_counting(function, x)[1]), any(hits))
"""


def test_importing_changes_nothing_and_the_persistent_cache_follows_the_switch(tmp_path):
    result = run_python("-c", CACHED, str(tmp_path))
    uses_kernels_and_hit_the_cache = ["False False", "True False", "False True", "True True"]
    assert result.stdout.splitlines() == uses_kernels_and_hit_the_cache, result.stderr
