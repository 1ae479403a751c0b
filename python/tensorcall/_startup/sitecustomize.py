"""Python runs this at its start while this folder is in PYTHONPATH.

It calls `replace_torch_rpc()` as soon as torch or tensorcall has been imported, so a process that
uses neither pays nothing. Any Python that the job starts reads it, so it needs no recent one.
"""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType


class ReplaceAfterImport:
    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "importlib.machinery.ModuleSpec | None":
        if name not in ("torch", "tensorcall"):
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_replace(module: ModuleType) -> None:
            is_first = self in sys.meta_path
            if is_first:
                sys.meta_path.remove(self)
            execute(module)
            # A Python of another environment may have torch alone.
            if is_first and importlib.util.find_spec("tensorcall"):
                importlib.import_module("tensorcall").replace_torch_rpc()

        spec.loader.exec_module = execute_and_replace  # type: ignore[method-assign]
        return spec


def run_hidden_sitecustomize() -> None:
    """Python runs only the first module of this name, and the system may have one of its own."""
    here = os.path.dirname(os.path.abspath(__file__))
    folders = [os.path.abspath(folder) for folder in sys.path]
    spec = importlib.machinery.PathFinder.find_spec(__name__, folders[folders.index(here) + 1 :])
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, ReplaceAfterImport())
run_hidden_sitecustomize()
