"""The manual's examples run, the reference is whole, and layers import downward."""

import ast
import operator
import pathlib
import re
import subprocess
import sys

import pytest

import regrew as rg

ROOT = pathlib.Path(__file__).parents[1]
LAYERS = [
    ["core"],
    ["spaces", "distributions", "problems", "prox", "mdp", "storage"],
    ["simulators"],
    ["estimators", "proximal", "episodes"],
    ["training", "diagnostics", "deployment"],
    ["plot", "constraints", "qreps"],
    ["performative", "fex", "lm", "auto", "extend"],
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {"__name__": __name__})


@pytest.mark.slow
def test_the_manuals_adapter_runs_a_pgx_game():
    import jax
    import pgx

    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/simulators.md").read_text(encoding="utf-8"), re.DOTALL)
    exec(next(block for block in blocks if "from_pgx" in block), names := {"rg": rg})
    problem, key = rg.episodes(names["from_pgx"](pgx.make("2048"), horizon=30)), jax.random.key(0)
    x = rg.draw(problem, rg.train(rg.auto(problem, batch_size=8), problem.init(key), key, 2).params, key, 8).x
    assert jax.numpy.take_along_axis(x.observation["action_mask"], x.action[..., None], -1)[x.mask].all()
    assert (x.reward.sum(1) > 50).all()


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert [name for name in rg.__all__ if not re.search(rf"`rg\.{name}\b", reference)] == []


def test_each_formula_names_a_function_and_a_test_that_exist():
    page = (ROOT / "docs/methods.md").read_text(encoding="utf-8")
    for name in re.findall(r"`rg\.([\w.]+)`", page):
        assert callable(operator.attrgetter(name)(rg))
    for path, test in re.findall(r"`([\w/.]+)::(\w+)`", page):
        assert f"def {test}(" in (ROOT / "tests" / path).read_text(encoding="utf-8")


def test_layers_import_downward():
    height = {name: level for level, names in enumerate(LAYERS) for name in names}
    for path in set(ROOT.glob("regrew/**/*.py")) - {ROOT / "regrew/__init__.py"}:
        own = path.relative_to(ROOT / "regrew").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "regrew":
                for name in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert height[name] <= height[own], f"{path} imports {name}"


def test_importing_needs_no_optional_package():
    optional = {"flax", "gymnax", "gymnasium", "orbax", "matplotlib", "onnx", "pandas", "sympy", "transformers"}
    code = f"import sys, regrew; sys.exit(sorted({optional} & set(sys.modules)) or None)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_missing_package_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnax", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[envs\]"):
        rg.episodes("CartPole-v1")
