"""What a model, a profile and a memory report show, in terminals and as HTML."""

from dataclasses import replace
from xml.etree import ElementTree

import jax
import pytest

from tests.kit import load, make, rand, rename
from tests.models import mlp

HOSTILE = '<b x="1">&\x1b[2J\u202e\n'
SPELT_OUT = r'<b x="1">&\x1b[2J\u202e\n'
OUR_TAGS = {"div", "strong", "table", "thead", "tbody", "tr", "th", "td", "details", "summary"}


def parsed(value):
    """Strict XML, so that an unclosed tag or a stray `<` fails."""
    return ElementTree.fromstring(value._repr_html_().replace("&nbsp;", " "))


def rows(value):
    return [[cell.text or "" for cell in row] for row in parsed(value).iter("tr")]


@pytest.fixture(scope="module")
def profile():
    case = make(17, "y = Exp(x)", {"x": rand(500)})
    case.model.graph.node[0].name = HOSTILE
    return load(case).profile(case.feeds)


def test_model_shows_its_signature_and_size():
    model = load(mlp())
    shown = repr(model).replace(", no native kernels", "")
    assert shown == "<onnx2jax.Model ('x': float32[batch, 4]) -> ('y': float32[batch, 3])>"
    assert ["input", "x", "float32[batch, 4]"] in rows(model)
    assert ["1", "Gemm"] in rows(model)
    assert "4 nodes · 67 parameters · 268 B of weights" in model._repr_html_()


def test_model_shows_its_patches():
    model = load(mlp()).patched({"h": abs})
    for value in (model, model.freeze(rand(2, 4))):
        assert "patched at 'h'" in repr(value)
        assert "patched at 'h'" in "".join(parsed(value).itertext())


def test_model_shows_whatever_its_leaves_are():
    model = load(mlp())
    assert rows(jax.tree.map(lambda leaf: "a label", model)) == rows(model)


def test_names_from_the_file_are_escaped(profile):
    case = make(17, "y = Relu(x)", {"x": rand(2)}, dims={"x": [HOSTILE]})
    model = load(rename(case, {"x": HOSTILE, "y": f"{HOSTILE}y"}))
    frozen = model.freeze(rand(2))
    for value in (model, frozen, model.inputs[0], model.outputs, profile, profile.groups[0]):
        for text in (str(value), repr(value)):
            assert SPELT_OUT in text
            assert text.replace("\n", "").isprintable()
    for value in (model, frozen, profile):
        assert {element.tag for element in parsed(value).iter()} <= OUR_TAGS
        assert any(SPELT_OUT in row for row in rows(value))


def test_large_model_stays_short():
    feeds = {f"x{index}": rand(1) for index in range(200)}
    model = load(make(17, f"y = Sum({', '.join(feeds)})", feeds, dims={"x0": ["n" * 5000]}))
    assert "and 192 more" in repr(model)
    assert ["input", "and 192 more", ""] in rows(model)
    assert len(repr(model)) < 500
    assert len(model._repr_html_()) < 5000


def test_long_profile_adds_up_what_it_leaves_out(profile):
    long = replace(profile, groups=(replace(profile.groups[0], seconds=1e-3),) * 100)
    assert ["90.000", "90.0", "", "", "", "90 more"] in rows(long)
    assert "80 more" in str(long)
    assert len(str(long).splitlines()) < 40


def test_profile_without_kernels_shows(profile):
    empty = replace(profile, groups=())
    assert "0 groups" in empty._repr_html_()
    assert "ms a call" in str(empty)


def test_memory_report_names_each_size(profile):
    assert ["2.0 kB", "", "outputs", "the results of a call"] in rows(profile.memory)
    assert "2.0 kB  outputs" in repr(profile.memory)
