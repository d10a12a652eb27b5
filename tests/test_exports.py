"""Exported names say that they come from their public package."""

import inspect
import pickle
import typing
from importlib import import_module

import pytest

from espy import Message, ToolCall
from espy.flows import Node


@pytest.mark.parametrize("package", ["espy", "espy.flows", "espy.rag", "espy.observe", "espy.batch"])
def test_each_class_and_function_gives_its_package_as_its_module(package):
    module = import_module(package)
    values = [getattr(module, name) for name in module.__all__]
    modules = {value.__module__ for value in values if inspect.isclass(value) or inspect.isfunction(value)}
    assert modules == {package}


def test_the_annotations_of_an_exported_class_still_resolve():
    assert typing.get_type_hints(Message)["tool_calls"] == tuple[ToolCall, ...]
    assert typing.get_origin(typing.get_type_hints(Node)["children"]) is list


def test_a_pickle_names_no_private_module():
    data = pickle.dumps(Message("assistant", "On it.", tool_calls=[ToolCall("c", "pay", {})]))
    assert b"espy._" not in data
