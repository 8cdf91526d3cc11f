"""What docs/architecture.md says about the code is true."""

import importlib
import inspect
import re
import traceback
from pathlib import Path

import pytest
import torch

import abreast
from tests.reference import loss_of, make_loader, make_model, make_sgd

SOURCE = Path(abreast.__file__).parent
DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("execution", ["eager", "no-read"])
def test_fit_reaches_backward_by_the_path_on_the_page(execution, monkeypatch):
    stacks, backward = [], torch.Tensor.backward
    monkeypatch.setattr(
        torch.Tensor, "backward", lambda loss: (stacks.append(traceback.extract_stack()), backward(loss))
    )
    model = make_model()
    abreast.Trainer(model, make_sgd(model), loss_of, execution=execution, progress=False).fit(make_loader(), steps=1)
    frames = [frame for frame in stacks[0] if SOURCE in Path(frame.filename).parents]
    assert len(frames) <= 9
    assert (Path(frames[-1].filename).name, frames[-1].line) == ("engine.py", "loss.backward()")
    page = (DOCS / "architecture.md").read_text(encoding="utf-8")
    assert re.search(".*".join(rf"\b{frame.name}\b" for frame in frames), page, re.DOTALL)


def test_the_built_in_callbacks_use_only_what_the_manual_names():
    manual = "".join(page.read_text(encoding="utf-8") for page in DOCS.glob("*.md") if page.name != "architecture.md")
    source = "".join(path.read_text(encoding="utf-8") for path in (SOURCE / "callbacks").glob("*.py"))
    used = set(re.findall(r"(?<![\w.])run\.(?:engine\.|world\.)?(\w+)", source))
    assert {"save", "load_weights", "warn"} <= used
    assert [name for name in used if not re.search(rf"`(\w+\.)*{name}[`(]", manual)] == []
    assert "state" not in used


def public_callables():
    for package in ("", ".optim", ".data", ".metrics", ".callbacks", ".strategies"):
        module = importlib.import_module(f"abreast{package}")
        yield from (value for name in module.__all__ if callable(value := getattr(module, name)))
    for kind in (abreast.Trainer, abreast.Engine, abreast.Run, abreast.strategies.Strategy):
        yield from (value for name, value in vars(kind).items() if inspect.isfunction(value) and name[0] != "_")


def test_each_public_docstring_names_the_arguments():
    missing, everything = {}, list(public_callables())
    for value in everything:
        # A class may refer to another that takes the same arguments.
        named = [other for other in everything if inspect.isclass(other) and f"`{other.__name__}`" in value.__doc__]
        text = "\n".join(each.__doc__ for each in [value, *(named if inspect.isclass(value) else ())])
        own = inspect.isfunction(value) or inspect.isfunction(value.__init__) or hasattr(value, "_fields")
        names = set(inspect.signature(value).parameters if own else ()) - {"self"}
        if value in (abreast.Run, abreast.World):  # users get these, and never make one
            names = set()
        if names := {name for name in names if not re.search(rf"\b{name}\b", text)}:
            missing[value.__qualname__] = names
    assert missing == {}
