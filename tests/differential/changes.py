"""Changes to the product's source text, made in memory, to plant faults."""

import importlib
import inspect
import textwrap
from contextlib import contextmanager
from functools import cache


@cache
def _function_and_changed_code(where, old, new):
    module_name, _, path = where.partition(":")
    function = module = importlib.import_module(module_name)
    for name in path.split("."):
        function = inspect.getattr_static(function, name)
    function = getattr(function, "fget", None) or getattr(function, "func", function)
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1, f"{where} does not hold {old!r} once"
    compiled = compile(source.replace(old, new), module.__file__, "exec")
    return function, next(each for each in compiled.co_consts if inspect.iscode(each))


@contextmanager
def _running(function, code):
    original, function.__code__ = function.__code__, code
    try:
        yield
    finally:
        function.__code__ = original


def changed(where, old, new):
    """Within the function `where`, such as "module:Class.method", the text `old` reads `new`."""
    return _running(*_function_and_changed_code(where, old, new))
