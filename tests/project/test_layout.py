"""The shape of the package: which way imports run, and its docstrings."""

import ast
import doctest
import graphlib
import inspect
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import lora_fx as lx

PACKAGE = Path(lx.__file__).parent
FILES = sorted(PACKAGE.rglob("*.py"))
# Each may import only those before it.
ORDER = [
    *["_errors", "_libraries", "_released", "__init__", "_torch", "_value", "_distributed"],
    *["_layers", "_routing", "_model", "_view", "_call", "_bind", "_export", "_check"],
    *[
        "_files",
        "_many",
        "_integrations",
        "_training",
        "_serving",
        "_api",
        "testing",
        "cli",
        "__main__",
    ],
]
LIBRARIES = "transformers|accelerate|diffusers|trl|peft|bitsandbytes|torchao|opacus|deepspeed"


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def parts_imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            package = path.relative_to(PACKAGE).parts[: -node.level]
            names = [node.module] if node.module else [alias.name for alias in node.names]
            yield from [(*package, *name.split("."))[0] for name in names]


def test_every_part_of_the_package_has_a_place_in_the_order():
    assert {part_of(path) for path in FILES} == set(ORDER)


def test_imports_run_one_way():
    upward = [
        (str(path.relative_to(PACKAGE)), part)
        for path in FILES
        for part in parts_imported(path)
        if part in ORDER[ORDER.index(part_of(path)) + 1 :]
    ]
    assert upward == [("__init__.py", "_api")]  # for type checkers, and at run time on first use


def test_the_engine_names_no_outside_library():
    engine = [
        p
        for p in FILES
        if part_of(p) in ("_value", "_layers", "_routing", "_model", "_call", "_bind")
    ]
    for path in set(engine) - {PACKAGE / "_call" / "plan.py"}:  # which reads an old pickle's keys
        for node in ast.walk(ast.parse(path.read_text())):
            names = [getattr(node, field, None) for field in ("module", "attr", "id", "value")]
            words = [name for name in names if isinstance(name, str) and " " not in name]
            assert not re.search(rf"\b({LIBRARIES})\b", " ".join(words)), (path, node.lineno)


def modules_imported(path):
    """Also those that are imported inside a function, or only for the type checker."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            candidates = [source, *(source / alias.name for alias in node.names)]
            yield from [file for c in candidates if (file := c.with_suffix(".py")) in FILES]


def test_no_imports_run_in_a_circle():
    graph = {path: set(modules_imported(path)) for path in FILES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(FILES)


def is_error(value):
    return isinstance(value, type) and issubclass(value, Exception)


@pytest.mark.parametrize("name", [n for n in lx.__all__ if not is_error(getattr(lx, n))])
def test_every_public_name_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    value = getattr(lx, name)
    assert re.search("Args:|Attributes:", inspect.getdoc(value))
    scope = {"torch": torch, "nn": nn, "lx": lx}
    tests = doctest.DocTestFinder().find(value, name, module=False, globs=scope)
    results = [doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test) for test in tests]
    assert sum(result.attempted for result in results)
    assert not sum(result.failed for result in results)
