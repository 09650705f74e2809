"""Changes to the product's source text, made in memory: planted faults, and rules that are switched off."""

import importlib
import inspect
import textwrap
from contextlib import contextmanager


@contextmanager
def changed(where, old, new):
    """Within the function `where`, such as "module:Class.method", the text `old` reads `new`."""
    module_name, _, path = where.partition(":")
    function = module = importlib.import_module(module_name)
    for name in path.split("."):
        function = inspect.getattr_static(function, name)
    function = getattr(function, "fget", None) or getattr(function, "func", function)
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1, f"{where} does not hold {old!r} once"
    compiled = compile(source.replace(old, new), module.__file__, "exec")
    original, function.__code__ = function.__code__, next(each for each in compiled.co_consts if inspect.iscode(each))
    try:
        yield
    finally:
        function.__code__ = original
