"""Makes an exported class or function give its public package as its `__module__`.

Tracebacks, reprs and new pickles then say `espy.Message`, which stays true when the code moves.
"""

import inspect
from collections.abc import Iterable
from typing import ForwardRef


def publish(package: str, exported: Iterable[object]) -> None:
    """Make `package` the module of each class and function in `exported`. Other values are left alone."""
    for value in exported:
        if inspect.isclass(value):
            _pin_annotations(value)
        if inspect.isclass(value) or inspect.isfunction(value):
            value.__module__ = package


def _pin_annotations(cls: type) -> None:
    """Tie each string annotation to the module that defines the class.

    `typing.get_type_hints` looks up a class's annotations in its `__module__`, which is about to change.
    A function needs no such care, because it keeps its own globals.
    """
    for name, annotation in inspect.get_annotations(cls).items():
        if isinstance(annotation, str):
            cls.__annotations__[name] = ForwardRef(annotation, module=cls.__module__, is_class=True)
