"""The list of patches, how a name is wrapped, and what follows when a patch does not fit."""

import asyncio
import importlib.metadata
import inspect
import sys
import types

import jax
import pytest
from byway._patches import JAX_RELEASES, PATCHES, _wrapping
from harness import byway_up, code
from packaging.requirements import Requirement


def test_each_name_has_one_wrapper():
    names = [name for patch in PATCHES for name in patch.wraps]
    assert len(names) == len(set(names))


def test_the_requirements_admit_the_tested_releases_and_no_later_one():
    required = map(Requirement, importlib.metadata.requires("byway"))
    specifiers = [it.specifier for it in required if it.name in ("jax", "jaxlib")]
    assert len(specifiers) == 2 and jax.__version__ in JAX_RELEASES
    for specifier in specifiers:
        assert all(release in specifier for release in JAX_RELEASES)
        assert "0.11.1" not in specifier and f"{JAX_RELEASES[-1]}.1" not in specifier


def test_a_wrapper_is_reached_through_references_from_before(monkeypatch):
    module = types.ModuleType("library")
    source = """
def scaling(factor):
    def scale(x, *, by=2):
        return x * by * factor
    return scale
scale = scaling(10)
async def wait(x): return x
"""
    exec(source, vars(module))  # noqa: S102
    user = types.ModuleType("user")
    monkeypatch.setitem(sys.modules, "library", module)
    monkeypatch.setitem(sys.modules, "user", user)
    module.builtin = user.renamed = jax.tree_util.Partial(abs)
    scale, wait, signature = module.scale, module.wait, inspect.signature(module.scale)
    for name in ("scale", "builtin"):
        _wrapping.wrap(f"library:{name}", lambda stock, *args, **kw: stock(*args, **kw) + 1)
    _wrapping.wrap("library:wait", lambda stock, x: stock(x + 1))
    assert (scale(1), scale(1, by=3), user.renamed(-1), asyncio.run(wait(1))) == (21, 31, 2, 2)
    assert inspect.signature(scale) == signature


@pytest.fixture(scope="module")
def up():
    with byway_up(workers=1, devices=1) as up:
        yield up


def with_changed_jax(change):
    """Changes JAX as a later release might, before byway sees it."""
    return code(f"""
        from byway._after_import import _waiting
        def change():
            from jax._src import compiler, pjit
            from jaxlib import _jax
            {change}
        _waiting["jax"].insert(0, change)
        import jax
        print(jax.numpy.arange(3).sum())
    """)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("del pjit._get_fastpath_data", "there is no jax._src.pjit:_get_fastpath_data"),
        ("pjit._get_fastpath_data = lambda out_tree, executable: 0", "takes (out_tree, exec"),
        ("compiler.compile_or_get_cached = lambda: 0", "compile_or_get_cached does not call"),
    ],
)
def test_a_required_patch_that_does_not_fit_stops_the_script(up, change, reason):
    done = up.run(with_changed_jax(change), check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert reason in done.stderr and f"works with jax {', '.join(JAX_RELEASES)}" in done.stderr


def test_any_other_patch_that_does_not_fit_costs_a_warning(up):
    done = up.run(with_changed_jax("del _jax.Device.memory_stats"))
    assert done.stdout == "3\n" and "`memory_stats` does not fit" in done.stderr
