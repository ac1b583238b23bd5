"""`help()` on a public name explains every argument."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import loaderd as ld
from loaderd_client import keras
from loaderd_client.field_operations import Field


def methods(*classes):
    members = ((name, member) for kind in classes for name, member in vars(kind).items())
    return [member for name, member in members if inspect.isfunction(member) and is_public(name)]


def is_public(name):
    return not name.startswith("_") or name in ("__getitem__", "__add__")


def documented(docstring):
    section = re.split(r"^(?:Args|Attributes):$", docstring, flags=re.MULTILINE)[1:]
    return re.findall(r"^    \**(\w+): ", "".join(section), re.MULTILINE)


FUNCTIONS = [function for name in ld.__all__ if inspect.isfunction(function := getattr(ld, name))]


@pytest.mark.parametrize(
    "public", [*FUNCTIONS, ld.Loader, ld.Stats, *methods(ld.Loader, ld.Dataset, Field)], ids=lambda p: p.__qualname__
)
def test_every_parameter_is_documented(public):
    assert documented(inspect.getdoc(public)) == [
        name for name in inspect.signature(public).parameters if name != "self"
    ]


def test_the_methods_of_the_keras_dataset_are_too():
    """From its source, since importing it loads Keras."""
    source = ast.parse(Path(keras.__file__).with_name("py_dataset.py").read_text())
    [kind] = [node for node in source.body if isinstance(node, ast.ClassDef)]
    for method in kind.body:
        if isinstance(method, ast.FunctionDef) and is_public(method.name):
            assert documented(ast.get_docstring(method)) == [argument.arg for argument in method.args.args[1:]]
