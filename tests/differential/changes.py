"""Changes to the product's source text, made in memory: planted faults, and rules that are switched off."""

import importlib
import inspect
import textwrap
from contextlib import contextmanager
from functools import cache
from types import FunctionType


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


def _call_both(*arguments, both):
    return both(*arguments)


@contextmanager
def compared(where, old, new, on_a_difference):
    """Changes nothing, and tells when the change would have given another result. The function has to be pure."""
    function, code = _function_and_changed_code(where, old, new)
    as_it_is, as_changed = (FunctionType(each, function.__globals__) for each in (function.__code__, code))
    as_it_is.__kwdefaults__ = earlier_defaults = function.__kwdefaults__

    def both(*arguments):
        if (result := as_it_is(*arguments)) != as_changed(*arguments):
            on_a_difference()
        return result

    function.__kwdefaults__ = {"both": both}
    try:
        with _running(function, _call_both.__code__):
            yield
    finally:
        function.__kwdefaults__ = earlier_defaults
