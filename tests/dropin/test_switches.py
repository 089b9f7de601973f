"""The options of `enable()`: what they reach, which setting wins, and what they promise."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.backends import run_modes
from support.cases import dense, depthwise, grouped
from support.inputs import allowing, arrays
from support.runs import exported, run_counting, run_python

import jax_gradops as jg

NHWC = ("NHWC", "HWIO", "NHWC")


def normal(*shapes, dtype="float32"):
    """Unlike small integers, these show the order of a sum in its last bits."""
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


X, W = normal((4, 16, 16, 48), (3, 3, 48, 48))


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    jg.disable()


def lax_conv(x, w, module=lax):
    return module.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=NHWC)


def with_gradients(function):
    return jax.value_and_grad(lambda x, w: (function(x, w) ** 2).sum(), (0, 1))


conv = partial(jg.conv, padding="SAME")
PROGRAMS = {
    "conv": with_gradients(conv),
    "conv_transpose": partial(jg.conv_transpose, padding="SAME"),
    "conv_backward": lambda x, w: jg.conv_backward(x, x, w, padding="SAME")[:2],
    "jg.lax": with_gradients(partial(lax_conv, module=jg.lax)),
    "lax": with_gradients(lax_conv),
    "lax in a loop": lambda x, w: lax.fori_loop(0, 2, lambda _, x: lax_conv(x, w), x),
    "lax in vmap": lambda x, w: jax.vmap(lax_conv)(jnp.stack([x, x]), jnp.stack([w, w])),
}


def kernels(function=conv):
    """The convolution kernels that `function` runs, having checked that `explain` agrees."""
    _, runs = run_counting(function, X, W)
    ran = {key.split("/")[1] for key in runs if key.startswith("conv")}
    assert ran == {s.kernel for s in jg.explain(function, X, W) if s.operation.startswith("conv")}
    return ran


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_switch_reaches_every_convolution_through_every_cache(name, wrap):
    function = wrap(PROGRAMS[name])
    for winograd in (True, False) * 2:
        with jg.enabled(winograd=winograd):
            assert kernels(function) == {"winograd" if winograd else "dense"}


def test_the_innermost_block_wins_and_then_the_last_enable():
    jg.enable(winograd=False)
    assert kernels() == {"dense"}
    with jg.enabled():
        assert kernels() == {"winograd"}
        with jg.enabled(winograd=False):
            jg.enable()
            assert kernels() == {"dense"}
        jg.enable(winograd=False)
        assert kernels() == {"winograd"}
    assert kernels() == {"dense"}
    jg.enable()
    assert kernels() == {"winograd"}


def test_disable_restores_the_default_outside_blocks():
    jg.enable(winograd=False)
    with jg.enabled(winograd=False):
        jg.disable()
        assert kernels() == {"dense"}
    assert kernels() == {"winograd"}


def test_a_block_holds_in_its_thread_and_enable_in_all():
    with ThreadPoolExecutor(1) as other:
        with jg.enabled(winograd=False):
            assert other.submit(kernels).result() == {"winograd"}
        jg.enable(winograd=False)
        assert other.submit(kernels).result() == {"dense"}


def test_an_exported_program_keeps_the_setting():
    with jg.enabled(winograd=False):
        function = exported(lax_conv, X, W)
    assert run_counting(function, X, W)[1] == {"conv_forward/dense": 1}


@pytest.mark.parametrize("value", ["false", None, 2, 0.0], ids=repr)
def test_a_bad_value_is_named_and_switches_nothing(value):
    message = f"winograd must be True or False; got {value!r}"
    with pytest.raises(TypeError, match=message):
        jg.enable(winograd=value)
    with pytest.raises(TypeError, match=message), jg.enabled(winograd=value):
        pass
    assert not run_counting(lax_conv, *arrays(X.shape, W.shape))[1]


CACHED = """
import sys, jax, numpy as np, jax_gradops as jg
from support.runs import run_counting
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
rng = np.random.default_rng(0)
x, w = (rng.standard_normal(shape, np.float32) for shape in [(4, 48, 16, 16), (48, 48, 3, 3)])
function = jax.jit(lambda x, w: jax.lax.conv(x, w, (1, 1), "SAME"))

def report():
    jax.clear_caches()
    events.clear()
    print(*run_counting(function, x, w)[1], any(event.endswith("cache_hits") for event in events))

for _ in range(2):
    report()
    with jg.enabled():
        report()
"""


def test_the_run_command_and_the_persistent_cache(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(CACHED)
    result = run_python("-m", "jax_gradops", "run", "--no-winograd", script, tmp_path / "cache")
    assert result.stdout.splitlines() == [
        f"conv_forward/{kernel} {hit}" for hit in (False, True) for kernel in ("dense", "winograd")
    ], result.stderr


BATCHES = (1, 2, 3, 8, 33)
# Under the kernel that each must reach on some instruction set; with none, two kernels cost about
# the same. Tiles span several small images, and cut up large ones.
LAYERS = {
    "conv_forward/dense": [
        dense((12, 12), channels=48, filters=40, padding=1),
        dense((2, 2), channels=300, filters=70, padding=1),
        dense((15, 14), 5, stride=2, padding=2),
        dense((70,), channels=600, filters=40, dilation=3, padding=((6, 0),)),
        dense((4, 5, 6), padding=1),
        grouped((7, 6), 3, 20, 17, padding=1),
    ],
    "conv_forward/pointwise": [
        dense((9, 11), 1, 70, 37),
        dense((1,), 1, 1100, 530),
        dense((9, 8), 1, stride=2),
    ],
    "conv_input_grad/few_channels": [
        dense((65, 63), 7, 3, 24, stride=2, padding=3),
        dense((4, 4), 3, 3, 16, padding=1),
    ],
    "conv_input_grad/scatter": [
        dense((12, 12), 5, 6, 32),
        dense((40, 41), 21, 6, 48),
        dense((32, 32), 3, 3, 32, padding=1),
        dense((5, 5), 5, 1, 8, padding=2),
        dense((700,), 81, 1, stride=4, padding=40),
    ],
    "conv_input_grad/": [
        dense((40, 41), 5, 6, 24, padding=2),
        dense((16, 16), 4, 5, 64, stride=4),
    ],
    # With few result channels, these run as their mirror images.
    "conv_forward/scatter": [
        dense((48, 50), 5, 64, 1, padding=2),
        dense((13, 14), 3, 37, 1, padding=1),
    ],
    "conv_forward/": [
        dense((48, 50), 5, 16, 3, padding=2),
        dense((3, 3), 3, 32, 2, padding=1),
        grouped((3, 3), 4, 8, 8, padding=1),
        depthwise((7, 10), multiplier=3, padding=1),
    ],
    "conv_forward/depthwise": [
        depthwise((9, 17), channels=37, padding=1),
        depthwise((57, 59), channels=16, padding=1),
        depthwise((11, 31), 5, stride=2, padding=2),
        depthwise((2, 2), 7, padding=3),
        depthwise((14, 14), 7, channels=64, padding=3),
        depthwise((19, 35), dilation=(3, 2), padding=(3, 2)),
        depthwise((300,), 31, padding=15),
        depthwise((5, 6, 7), padding=1),
    ],
    "conv_forward/narrow_groups": [
        grouped((9, 8), 13, 2, 2, stride=(2, 1), padding=1),
        grouped((21, 23), 16, 4, 4, padding=1),
        grouped((7, 6), 5, 9, 2, padding=1),
    ],
}


def bits(array):
    return np.asarray(array).view(f"u{array.dtype.itemsize}")


@pytest.mark.parametrize("first", [False, True], ids=["last", "first"])
@pytest.mark.parametrize(
    ("kernel", "case", "dtype"),
    [(kernel, case, "float32") for kernel, cases in LAYERS.items() for case in cases]
    + [(kernel, cases[0], "float64") for kernel, cases in LAYERS.items()],
    ids=str,
)
def test_without_winograd_an_example_gets_the_same_bits_in_any_batch(kernel, case, dtype, first):
    case = replace(case, batch=max(BATCHES), first=first, precision="default")
    x, w, bias, dy = normal(*case.shapes, dtype=dtype)
    # The examples take other places than in the whole.
    choices = [(np.arange(batch) + 5) % case.batch for batch in BATCHES]
    with allowing(dtype):
        inputs, *parts = jax.device_put([(x[own], w, bias, dy[own]) for own in (..., *choices)])
    y_and_dx = jax.jit(lambda x, w, bias, dy: case.passes("native")(x, w, bias, dy)[:2])
    reached, differences = set(), []
    for isa, context in run_modes("native").items():
        with context, allowing(dtype), jg.enabled(winograd=False):
            whole = [bits(a) for a in y_and_dx(*inputs)]
            for chosen, part in zip(choices, parts, strict=True):
                results, runs = run_counting(y_and_dx, *part)
                reached |= set(runs)
                for name, got, want in zip(("y", "dx"), map(bits, results), whole, strict=True):
                    if any((a != want[place]).any() for a, place in zip(got, chosen, strict=True)):
                        differences.append(f"{name} in a batch of {len(chosen)} on {isa}: {runs}")
    # Channels first, small depthwise windows have the width in the lanes.
    others = ["conv_forward/along_width"] * (first and kernel == "conv_forward/depthwise")
    assert any(key.startswith((kernel, *others)) for key in reached)
    assert not differences, "\n".join(differences)
