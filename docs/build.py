"""Builds the manual as a site, with Sphinx. Any warning is an error. It needs the extra `docs`.

    python docs/build.py    # then open site/index.html

The notebooks are run first, for their pictures.
"""

import argparse
import concurrent.futures
import inspect
import pathlib
import shutil
import subprocess
import sys
import tempfile
import types

import nbclient
import nbformat

import regrew as rg

ROOT = pathlib.Path(__file__).parents[1]
LONG = {"hopper", "language_model"}  # notebooks that take many minutes, and the extras robots and export
SECTIONS = {
    "Guides": "episodes simulators operations language_models black_box logs formulas deploying",
    "Topics": "problems regularizers estimators training constraints mdp performative moving_over",
    "About": "reference benchmarks methods architecture",
}


def run_notebook(path):
    with tempfile.TemporaryDirectory() as folder:
        nbformat.write(nbclient.execute(nbformat.read(path, 4), cwd=folder, timeout=3600), path)


def reference(name, module):
    """Returns the page of a module's public names."""
    own = [entry for entry, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
    lines = [name, "=" * len(name), ""]
    for entry in sorted(getattr(module, "__all__", own), key=str.lower):
        repeated = module is not rg and getattr(rg, entry, None) is getattr(module, entry)
        if callable(value := getattr(module, entry)) and not entry.startswith("_") and not repeated:
            kind = "class" if inspect.isclass(value) else "function"
            lines += [f".. auto{kind}:: {module.__name__}.{entry}", ""]
    return "\n".join(lines)


def contents(sections):
    trees = [f"```{{toctree}}\n:caption: {name}\n:hidden:\n\n" + "\n".join(pages) + "\n```" for name, pages in sections]
    return "\n\n" + "\n\n".join(trees)


def stage(source):
    """Lays the pages out as the repository has them, so that their links hold in both places."""
    for folder in ("docs", "notebooks", "examples"):
        shutil.copytree(ROOT / folder, source / folder)
    for name in ("CHANGELOG.md", "CITATION.cff", "CONTRIBUTING.md"):
        shutil.copy(ROOT / name, source)
    modules = {f"rg.{name}": value for name in rg.__all__ if isinstance(value := getattr(rg, name), types.ModuleType)}
    (source / "api").mkdir()
    for name, module in ({"rg": rg} | modules).items():
        (source / "api" / f"{name}.rst").write_text(reference(name, module), encoding="utf-8")

    sections = {name: [f"docs/{page}" for page in pages.split()] for name, pages in SECTIONS.items()}
    notebooks = sorted((path.stem for path in source.glob("notebooks/*.ipynb")), key=lambda x: (x != "first_steps", x))
    about = [*sections.pop("About"), "CHANGELOG", "CONTRIBUTING"]
    sections["Notebooks"] = [f"notebooks/{name}" for name in notebooks]
    sections |= {"Every name": [f"api/{name}" for name in ("rg", *modules)], "About": about}
    opening = "```{include} docs/index.md\n:relative-docs: .\n```"
    (source / "index.md").write_text(opening + contents(sections.items()), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=pathlib.Path, default=ROOT / "site")
    parser.add_argument("--notebooks", choices=["none", "short", "all"], default="short", help="which ones to run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        stage(source := pathlib.Path(folder))
        paths = [] if arguments.notebooks == "none" else sorted(source.glob("notebooks/*.ipynb"))
        with concurrent.futures.ProcessPoolExecutor(2) as pool:
            list(pool.map(run_notebook, [p for p in paths if arguments.notebooks == "all" or p.stem not in LONG]))
        command = [sys.executable, "-m", "sphinx", "-q", "-W", "-E", "-c", ROOT / "docs", source, arguments.out]
        sys.exit(subprocess.call(command))
