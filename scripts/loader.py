import builtins
from types import ModuleType, SimpleNamespace
from typing import Any


def load_modules(sources: dict[str, str], folder: str) -> dict[str, ModuleType]:
    """Runs each text as a module, in order. A traceback names their files as if they lay in `folder`.

    They find each other here and not in sys.modules, since an earlier version may still be at work in this process.
    """
    modules: dict[str, ModuleType] = {}

    def import_module(name: str, *details: Any, **options: Any) -> ModuleType:
        return modules.get(name) or builtins.__import__(name, *details, **options)

    def source_of(name: str) -> str:
        return sources[name].removeprefix("\n")

    shared = {
        "__builtins__": vars(builtins) | {"__import__": import_module},
        "__loader__": SimpleNamespace(get_source=source_of),
    }
    for name in sources:
        modules[name] = module = ModuleType(name)
        vars(module).update(shared)
        file = f"{folder}/{name.replace('.', '/')}.py"
        exec(compile(source_of(name), file, "exec", dont_inherit=True), vars(module))
    return modules
