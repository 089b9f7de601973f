"""`explain` and `profile` leave models as they were, whatever the function assigns to."""

import collections
import contextlib
import gc
import os
import queue
import textwrap
import threading
import types
from functools import partial

os.environ["KERAS_BACKEND"] = "jax"

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from support.compare import assert_equal
from support.runs import run_python

import jax_gradops as jg
from jax_gradops import profiling

X, W = np.ones((2, 6, 6, 4), np.float32), jnp.ones((3, 3, 4, 4))
Y = np.ones((2, 4, 4, 4), np.float32)
TOOLS = {
    "explain": jg.explain,
    "explain_for": partial(jg.explain_for, "tpu"),
    "profile": jg.profile,
}
each_tool = pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
latest = None


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(profiling, "_SECONDS", 0)


def updated(w, x):
    return w - jax.grad(lambda w: (jg.conv(x, w) ** 2).sum())(w)


def operations(report):
    return {row.operation for row in report}


class Slotted:
    __slots__ = ("unset", "w")


class Trainer:
    best = None

    def __init__(self):
        self.w, self.steps, self.history, self.slotted = W, 0, [], Slotted()
        self.nested = ({"ordered": collections.OrderedDict(b=1, a=2)}, types.SimpleNamespace(w=W))
        self.recent, self.tags, self.slotted.w = collections.deque([1], maxlen=1), {"old"}, W

    def step(self, x, fail=False):
        global latest
        self.w = self.added = latest = Trainer.best = w = updated(self.w, x)
        self.slotted.w = self.slotted.unset = self.nested[1].w = w
        self.nested[0]["ordered"]["b"] = self.nested[0]["ordered"].pop("a") + w
        self.steps += 1
        self.history.append({"w": w})
        self.recent.append(w)
        self.tags.add("new")
        if fail:
            raise ZeroDivisionError

    def check_is_new(self):
        assert self.w is self.slotted.w is self.nested[1].w is W
        assert latest is Trainer.best is None
        assert not hasattr(self, "added") and not hasattr(self.slotted, "unset")
        assert (self.steps, self.history, [*self.recent], self.tags) == (0, [], [1], {"old"})
        assert list(self.nested[0]["ordered"].items()) == [("b", 1), ("a", 2)]


ROUTES = {
    "method": lambda trainer: (trainer.step, X),
    "argument": lambda trainer: (Trainer.step, trainer, X),
    "closure": lambda trainer: (lambda x: trainer.step(x), X),
    "partial": lambda trainer: (partial(Trainer.step, trainer), X),
    "jit": lambda trainer: (jax.jit(trainer.step), X),
    "loop": lambda trainer: (partial(jax.lax.map, trainer.step), X[None]),
    "grad": lambda trainer: (jax.grad(lambda x: trainer.step(x) or x.sum()), X),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
@each_tool
def test_assignments_are_undone(tool, route):
    trainer = Trainer()
    tool(*route(trainer))
    trainer.check_is_new()


@each_tool
def test_assignments_are_undone_after_an_error(tool):
    trainer = Trainer()
    with pytest.raises(ZeroDivisionError):
        tool(trainer.step, X, fail=True)
    trainer.check_is_new()


def test_an_update_of_a_closures_variable_is_computed_but_not_kept():
    w = W

    def step(x):
        nonlocal w
        w = updated(w, x)

    assert "conv_weight_grad" in operations(jg.profile(step, X))
    assert w is W


def test_another_threads_work_is_not_undone():
    batches = queue.Queue()
    shared = types.SimpleNamespace(lock=threading.Lock(), loaded=[], outputs=[])

    def load():
        batches.put(1)
        shared.loaded.append(1)

    def step(x):
        loader = threading.Thread(target=load)
        loader.start()
        loader.join()
        shared.outputs.append(x)

    jg.explain(step, X)
    assert (batches.qsize(), shared.loaded, shared.outputs) == (1, [1], [])


@pytest.mark.parametrize("form", ["plain", "jitted", "compiled"])
def test_refs_keep_their_values(form):
    given, closed_over = jax.new_ref(W), jax.new_ref(0.0)

    def step(w, x):
        w[...] = updated(w[...], x)
        closed_over[...] += 1

    assert "conv_weight_grad" in operations(jg.explain(step, given, X))
    step = step if form == "plain" else jax.jit(step)
    step = step.lower(given, X).compile() if form == "compiled" else step
    assert "conv_weight_grad" in operations(jg.profile(step, given, X))
    assert_equal((given[...], closed_over[...]), (W, np.float32(0)))


def keras_model(built=True):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    stack = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.Dropout(0.5)]
    model = keras.Sequential([keras.Input(X.shape[1:])] * built + stack)
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
    return model


def keras_state(model):
    return [np.array(v) for v in (*model.variables, *model.optimizer.variables)]


@pytest.fixture(scope="module")
def trained():
    model = keras_model()
    model.train_on_batch(X, Y)
    return model


@contextlib.contextmanager
def left_whole(model):
    before, names = keras_state(model), set(vars(model))
    yield
    assert_equal(keras_state(model), before)
    assert set(vars(model)) == names
    assert np.isfinite(model.train_on_batch(X, Y))


@each_tool
def test_a_keras_model_in_training(tool, trained):
    def step(x):
        gradients = [jnp.full(v.shape, trained(x, training=True).sum()) for v in variables]
        trained.optimizer.apply(gradients, variables)

    variables = trained.trainable_variables
    for fn in (partial(trained, training=True), step):
        with left_whole(trained):
            assert operations(tool(fn, X)) & {"conv_general_dilated", "conv_forward"}


def test_a_keras_model_that_cannot_be_followed(trained):
    models = iter([trained])
    with left_whole(trained):
        jg.explain(lambda x: next(models)(x, training=True), X)


def test_a_keras_model_that_is_not_built_yet():
    model = keras_model(built=False)
    assert len(jg.explain(model, X, training=True)) == 1
    assert not model.built and not model.layers[0].weights
    assert np.isfinite(model.train_on_batch(X, Y))


@pytest.mark.parametrize("closed_over", [False, True])
@pytest.mark.parametrize(
    "loop", ["fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"]
)
def test_keras_loops_are_refused(loop, closed_over, trained):
    arguments = getattr(trained, loop), *([X] if "predict" in loop else [X, Y])
    with left_whole(trained), pytest.raises(TypeError, match="cannot be traced"):
        jg.profile(*([partial(*arguments)] if closed_over else arguments))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_first_fit_is_refused(is_frozen):
    model = keras_model()
    if is_frozen:
        gc.freeze()
    for fn in (model.fit, lambda x, y: model.fit(x, y)):
        with pytest.raises(TypeError, match="cannot be traced"):
            jg.explain(fn, X, Y)
    assert not model.optimizer.built


def test_a_refused_fit_starts_no_callback(trained, tmp_path):
    log = tmp_path / "log.csv"
    log.write_text("kept")
    fit = trained.fit
    with pytest.raises(TypeError, match="cannot be traced"):
        jg.explain(lambda: fit(X, Y, callbacks=[keras.callbacks.CSVLogger(log)]))
    assert log.read_text() == "kept"


@each_tool
def test_what_the_refusal_says_to_pass_works(tool, trained):
    with pytest.raises(TypeError, match=r"model\.train_step, state, \(x, y\)") as refusal:
        tool(trained.train_on_batch, X, Y)
    names = {"model": trained}
    exec(textwrap.dedent(str(refusal.value).partition(" with\n")[2]), names)
    with left_whole(trained):
        report = tool(trained.train_step, names["state"], (X, Y))
    assert sum(row.operation.startswith("conv_") for row in report) >= 2


@each_tool
def test_flax_nnx(tool):
    # It uses JAX's private API, so it may lag behind the newest release.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), lambda x: jg.conv(x, W)
    )
    before = jax.tree.leaves(model)

    @nnx.jit
    def step(model, x):
        gradients = nnx.grad(lambda model: (model(x) ** 2).sum())(model)
        nnx.update(model, gradients)

    assert "conv_input_grad" in operations(tool(step, model, X))
    with pytest.raises(Exception, match="an argument of fn"):
        tool(lambda x: model(x), X)
    assert list(map(id, jax.tree.leaves(model))) == list(map(id, before))


@each_tool
def test_equinox_state_is_not_used_up(tool):
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(6, "batch", mode="batch")
    apply = jax.vmap(norm, (0, None), (0, None), axis_name="batch")
    before = jax.tree.leaves(state)
    tool(apply, X, state)
    tool(lambda x: apply(x, state), X)
    assert_equal(state, before)


def test_the_tools_do_not_import_keras():
    code = "import sys, jax_gradops as jg; jg.explain(abs, 1); print('keras' in sys.modules)"
    assert run_python("-c", code).stdout == "False\n"


def test_jax_keeps_its_own_state_wherever_it_is_installed():
    result = run_python(
        "-c",
        "import site; site.getsitepackages = lambda: []\n"
        "import jax, jax_gradops as jg\n"
        "x, w = jax.numpy.ones((8, 16, 32, 32)), jax.numpy.ones((16, 16, 3, 3))\n"
        "def conv(x, w): return jax.lax.conv(x, w, (1, 1), 'SAME')\n"
        "jg.enable(), jg.profile(conv, x, w), print(jax.jit(conv)(x[:2], w).max())",
    )
    assert result.stdout == "144.0\n", result.stderr
