"""Finds which of a plugin's interfaces an engine lacks.

A table maps a dotted name to the parameters that the plugin relies on. The name is that of a
class, a function, a method or an attribute.
"""

import dis
import inspect
import json
import os
import pkgutil
import subprocess
import sys
from collections.abc import Mapping, Sequence

from spectre.errors import SetupError

Interfaces = Mapping[str, Sequence[str]]


def members(owner: str, names: str) -> dict[str, tuple[str, ...]]:
    """Entries for a table, of which no parameter matters."""
    return {f"{owner}.{name}": () for name in names.split()}


def lacking(interfaces: Interfaces, environment: Mapping[str, str]) -> list[str]:
    """Looks in another process, which gets these variables too.

    An engine's modules patch PyTorch and touch the GPU as they are imported, so importing them
    here, out of the engine's own order, could change how it runs.
    """
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=json.dumps(interfaces),
        env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if not done.stdout:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise SetupError(f"The engine failed as its interfaces were checked: {cause}")
    return list(json.loads(done.stdout))


def _lacks(name: str, parameters: Sequence[str]) -> list[str]:
    try:
        found = pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return [] if _is_instance_attribute(name) else [name + _import_failure(name)]
    taken = inspect.signature(found).parameters if parameters else ()
    return [f"the parameter {each} of {name}" for each in parameters if each not in taken]


def _is_instance_attribute(name: str) -> bool:
    """Whether the class declares it as a field, or one of its methods sets it."""
    owner_name, _, attribute = name.rpartition(".")
    try:
        owner = pkgutil.resolve_name(owner_name)
    except (AttributeError, ImportError):
        return False
    for base in getattr(owner, "__mro__", ()):
        if attribute in inspect.get_annotations(base):
            return True
        for method in filter(inspect.isfunction, vars(base).values()):
            steps = dis.get_instructions(inspect.unwrap(method))
            if any((step.opname, step.argval) == ("STORE_ATTR", attribute) for step in steps):
                return True
    return False


def _import_failure(name: str) -> str:
    """The reason, if a module on the way to this name is there and cannot be imported."""
    parts = name.split(".")
    for count in range(1, len(parts)):
        module = ".".join(parts[:count])
        try:
            __import__(module)
        except ImportError as error:
            return "" if error.name == module else f" ({error})"
    return ""


def _main() -> None:
    # Engines log to standard output, which must carry only the answer.
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)
        interfaces = json.load(sys.stdin)
        json.dump([each for entry in interfaces.items() for each in _lacks(*entry)], answer)


if __name__ == "__main__":
    _main()
