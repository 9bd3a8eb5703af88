"""`help` on a public name tells a newcomer what it takes and gives, with an example. Doctests run the examples."""

import dataclasses
import inspect
import re
import types

import pytest

import regrew as rg


def public_names():
    modules = [rg, *(value for name in rg.__all__ if isinstance(value := getattr(rg, name), types.ModuleType))]
    for module in modules:
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", own):
            if callable(value := getattr(module, name)) and not name.startswith("_") and "regrew" in value.__module__:
                yield pytest.param(value, id=f"{module.__name__}.{name}")


def arguments(value):
    """Returns the signature, unless the value is a class that users do not construct."""
    constructed = dataclasses.is_dataclass(value) or hasattr(value, "_fields") or "__init__" in vars(value)
    return inspect.signature(value) if constructed or not inspect.isclass(value) else inspect.Signature()


@pytest.mark.parametrize("value", list(public_names()))
def test_help_is_whole(value):
    text, signature = inspect.cleandoc(value.__doc__ or ""), arguments(value)
    assert re.match(r"(?!Args:|>>>).{10}", text), "it needs a summary"
    assert ">>> " in text, "it needs an example"
    described = {name for names in re.findall(r"^    ([*\w, ]+): ", text, re.M) for name in re.findall(r"\w+", names)}
    assert [name for name in signature.parameters if name not in described] == []
    if not inspect.isclass(value) and signature.return_annotation not in (None, "None"):
        assert "\nReturns:\n" in text
    types_shown = [str(one.annotation) for one in signature.parameters.values()] + [str(signature.return_annotation)]
    assert not re.search(r"regrew\.\w+\.|_src\.|collections\.abc|jaxlib", " ".join(types_shown))
