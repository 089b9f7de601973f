"""The means of the pass itself: patterns, the verifier and the dump."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support.fusion import conv, fresh, lowered, normal
from support.paths import ROOT

import jax_gradops as jg
from jax_gradops._program import pipeline
from jax_gradops._program.ir.graph import Freedom
from jax_gradops._program.ir.jaxprs import to_graph, to_jaxpr
from jax_gradops._program.ir.patterns import Op, private, reshaped, rewrite, rule
from jax_gradops._program.ir.verifier import verify
from jax_gradops._program.ir.views import RESHAPES

X, W = normal((2, 6, 6, 8), (1, 1, 8, 8))
KEY = jax.random.key(1)


def graph_of(function):
    graph = to_graph(jax.make_jaxpr(function)(X))
    graph.freedom = Freedom.FULL
    return graph


def kinds_after(own, function):
    graph = graph_of(function)
    rewrite(graph, [own])
    verify(graph)
    return [equation.primitive.name for equation in to_jaxpr(graph).eqns]


def test_rules_see_the_nodes_that_they_have_made():
    @rule(Op("abs", Op("neg", "x")))
    def drop_sign(build, node, x):
        return build.again(node, x)

    assert kinds_after(drop_sign, lambda x: lax.abs(lax.neg(lax.neg(lax.neg(x))))) == ["abs"]


def test_a_sum_matches_either_way_round_and_a_difference_does_not():
    @rule(Op("add sub", Op("neg"), "other"))
    def keep_other(build, node, other):
        return other

    assert kinds_after(keep_other, lambda x: lax.abs(x) + -x) == ["abs"]
    assert kinds_after(keep_other, lambda x: lax.abs(x) - -x) == ["abs", "neg", "sub"]


@pytest.mark.parametrize(("look", "left"), [(reshaped, ["reshape"]), (private, ["reshape", "neg"])])
def test_only_a_private_value_is_known_to_go_with_its_reader(look, left):
    @rule(Op("neg", look(Op("neg", "x"))))
    def cancel(build, node, x):
        return x

    assert kinds_after(cancel, lambda x: -(-x).ravel()) == ["reshape"]
    assert kinds_after(cancel, lambda x: (-(y := -x).ravel(), y)) == ["neg", *left]


def test_a_pattern_that_lists_a_kernels_operands_does_not_overlook_a_bias():
    graph = graph_of(lambda x: jg.conv(jg.conv(x, W), W, bias=W[0, 0, 0]))
    pipeline.READING["inline"](graph)
    found = {
        name: [len(node.operands) for node in graph.nodes for _ in pattern.match(node)]
        for name, pattern in {
            "listed": Op("gradops_conv_forward", "x", "w"),
            "named": Op("gradops_conv_forward", w="w"),
            "with": Op("gradops_conv_forward", bias="b"),
            "without": Op("gradops_conv_forward", bias=None),
        }.items()
    }
    assert found == {"listed": [2], "named": [2, 3], "with": [3], "without": [2]}


def test_a_rule_that_declines_leaves_nothing_behind():
    @rule(Op("neg", "x"))
    def hesitate(build, node, x):
        build.convert(x, "bfloat16")

    assert kinds_after(hesitate, lax.neg) == ["neg"]


def test_a_rule_needs_the_freedom_that_it_names():
    graph = graph_of(lax.neg)
    graph.freedom = Freedom.RESHAPE
    rewrite(graph, [rule(Op("neg", "x"))(lambda build, node, x: x)])
    assert graph.edits == 0


@pytest.mark.parametrize("kind", ["sine", "gradops_convolution"])
def test_a_pattern_for_no_known_primitive_is_refused(kind):
    with pytest.raises(ValueError, match=f"no node is of the kind {kind}"):
        Op(kind)


def test_an_analysis_is_computed_again_only_after_an_edit():
    graph, seen = graph_of(lambda x: lax.neg(lax.abs(x))), []

    def count(graph):
        seen.append(len(graph.nodes))

    for kind in ("exp", "abs", "exp"):
        graph.analysis(count)
        rewrite(graph, [rule(Op(kind, "x"))(lambda build, node, x: x)])
    assert seen == [2, 1]


@pytest.mark.parametrize(
    ("replace", "fault"),
    [
        (lambda build, node, x: build.convert(x, "float16"), "cannot be replaced by one of"),
        (lambda build, node, x: build.add(lax.abs_p, X.shape, node.result), "no earlier node"),
        (lambda build, node, x: build.add(lax.abs_p, (X.size,), x), "abs gives"),
        (lambda build, node, x: x.readers.append(node) or x, "readers is out of date"),
    ],
)
def test_a_faulty_rule_is_found(replace, fault):
    with pytest.raises((AssertionError, TypeError), match=fault):
        kinds_after(rule(Op("neg", "x"))(replace), lax.neg)


def test_a_cycle_of_waits_is_found():
    graph = graph_of(lambda x: lax.neg(lax.abs(x)))
    graph.nodes[0].wait_for(graph.nodes[1].result)
    with pytest.raises(ValueError, match="cycle"):
        graph.sort()


def test_the_suite_verifies_after_each_pass(monkeypatch):
    def reverse(program):
        program.commit(program.nodes[::-1])

    monkeypatch.setitem(pipeline.IMPROVING, "biases", reverse)
    with pytest.warns(RuntimeWarning, match="(?s)a fault of its own.*no earlier node"):
        lowered(lambda x, w: jnp.tanh(conv(x, w)), X, W)


def blocks_of(page, heading, language):
    text = (ROOT / page).read_text("utf-8").split(f"## {heading}\n")[1].split("\n## ")[0]
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def test_the_architecture_shows_the_graphs_that_are_printed(monkeypatch, capsys):
    place = "docs/architecture.md", "One program, through the passes"
    monkeypatch.setenv("JAX_GRADOPS_DUMP", "inline,biases,schedule")
    exec(blocks_of(*place, "python")[0], {})
    printed, shown = capsys.readouterr().err, "".join(blocks_of(*place, "text"))
    # Releases of JAX differ in their reshapes.
    steps = [own for own in re.findall(r"= (\w+)\(", shown) if own not in RESHAPES.split()]
    assert steps.count("gradops_fused_loop") == 2
    assert re.search(".*".join(steps), printed, re.DOTALL)
    assert re.findall(r"fused=\(.*?\)", printed) == re.findall(r"fused=\(.*?\)", shown)


def test_every_pass_can_be_printed_with_its_bodies(monkeypatch, capsys):
    def loss(w, key):
        w = w + jax.jit(lambda: jax.random.normal(KEY))()
        step = jax.checkpoint(lambda x, _: (jnp.tanh(conv(x, w)), jax.random.normal(key)))
        return lax.cond(w[0, 0, 0, 0] > 0, jnp.max, jnp.sum, lax.scan(step, X, length=2)[0])

    monkeypatch.setenv("JAX_GRADOPS_DUMP", "all")
    with jg.enabled():
        fresh(jax.grad(loss)).lower(W, jax.random.key(0))
    printed = capsys.readouterr().err
    assert re.findall(r"# after (\w+)", printed) == [*pipeline.READING, *pipeline.IMPROVING]
    assert "\n        given " in printed
    assert "; twins 0" in printed
