"""The extension works only with the very torch that it was built with."""

import importlib.util
import runpy
import sys
from pathlib import Path

from tensorcall._build import TORCH_VERSION


def installed_torch_version() -> str | None:
    """Returns `torch.__version__`, without taking the seconds that importing torch takes."""
    if version := getattr(sys.modules.get("torch"), "__version__", None):
        return str(version)
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    return str(runpy.run_path(str(Path(spec.origin).with_name("version.py")))["__version__"])


def check_torch_version() -> None:
    found = installed_torch_version()
    if found != TORCH_VERSION:
        raise ImportError(
            f"this tensorcall was built with torch {TORCH_VERSION}, and "
            f"{f'torch {found}' if found else 'no torch'} is installed. Install that torch, or "
            "build tensorcall again: pip install --force-reinstall --no-deps --no-cache-dir SOURCE"
        )
