"""Keeps the whole training state of a job in one file.

>>> checkpoint.save("run.pt", model=pipeline, optimizer=optimizer, epoch=3)
>>> checkpoint.load("run.pt", model=pipeline, optimizer=optimizer)
{'epoch': 3}
"""

import os
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tensorcall import rpc
from tensorcall._errors import CheckpointError
from tensorcall.nn import RemoteModule
from tensorcall.optim import DistributedOptimizer, _Shard
from tensorcall.pipeline import Pipeline

__all__ = ["load", "save"]

_FORMAT = 1


def save(path: str | os.PathLike[str], /, **state: Any) -> None:
    """Writes each keyword's state, and the random generators of the workers that hold it.

    A keyword is a `RemoteModule`, a `Pipeline`, a `DistributedOptimizer`, anything else with a
    `state_dict`, or plain data. If saving fails, the file holds what it held before.
    """
    parts = {name: _parts(value) for name, value in state.items() if _has_state(value)}
    contents = {
        "tensorcall": _FORMAT,
        "states": {name: [_ask(p, _state_of) for p in found] for name, found in parts.items()},
        "values": {name: value for name, value in state.items() if name not in parts},
        "generators": [rpc.rpc_sync(worker, _generators) for worker in _workers(parts)],
    }
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name}.{os.urandom(8).hex()}")
    try:
        with draft.open("xb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        if types := torch.serialization.get_unsafe_globals_in_checkpoint(draft):
            raise TypeError(f"{', '.join(sorted(types))} could be loaded only by running code")
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except (OSError, RuntimeError, TypeError, AttributeError, pickle.PickleError) as error:
        raise CheckpointError(f"cannot save the checkpoint {os.fspath(path)!r}: {error}") from error
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], /, **state: Any) -> dict[str, Any]:
    """Restores these keywords and the generators, and returns the plain data that was saved.

    It runs no code from the file. One that is damaged or does not fit changes nothing.
    """
    parts = {name: _parts(value) for name, value in state.items()}
    try:
        contents = _read(path)
        for name, found in parts.items():
            _check_fit(name, found, contents["states"])
    except (OSError, RuntimeError, ValueError, zipfile.BadZipFile, pickle.PickleError) as error:
        raise CheckpointError(f"cannot load the checkpoint {os.fspath(path)!r}: {error}") from error
    for name, found in parts.items():
        for part, saved in zip(found, contents["states"][name], strict=True):
            _ask(part, _restore, saved)
    if parts.keys() == contents["states"].keys():
        for worker, saved in zip(_workers(parts), contents["generators"], strict=False):
            rpc.rpc_sync(worker, _set_generators, saved)
    return contents["values"]  # type: ignore[no-any-return]


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:  # torch itself does not look at the checksums.
        if archive.testzip() is not None:
            raise ValueError("it is damaged")
    contents = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(contents, dict) or contents.get("tensorcall") != _FORMAT:
        raise ValueError("it was not written by checkpoint.save, or by a newer release")
    return contents


def _check_fit(name: str, parts: list[Any], states: dict[str, list[Any]]) -> None:
    if name not in states:
        raise ValueError(f"it has no state for {name}, but for {sorted(states)}")
    if len(states[name]) != len(parts):
        raise ValueError(f"its {name} has {len(states[name])} stages, not {len(parts)}")
    for part, saved in zip(parts, states[name], strict=True):
        if isinstance(part, DistributedOptimizer):
            part._check_fit(saved)
        elif isinstance(part, (rpc.RRef, torch.nn.Module)):
            has, needs = _shapes(saved), _ask(part, _shapes_of)
            if misfits := sorted(k for k in has | needs if has.get(k, "") != needs.get(k, "")):
                raise ValueError(f"these of {name} are missing, extra or misshapen: {misfits}")


def _has_state(value: Any) -> bool:
    return isinstance(value, Pipeline) or hasattr(value, "state_dict")


def _parts(value: Any) -> list[Any]:
    """Returns objects that have a `state_dict`, and references to such."""
    if not _has_state(value):
        raise TypeError(f"a {type(value).__name__} has no state to load; load() returns plain data")
    stages = value.stages if isinstance(value, Pipeline) else [value]
    return [stage.module_rref if isinstance(stage, RemoteModule) else stage for stage in stages]


def _workers(parts: dict[str, list[Any]]) -> list[rpc.WorkerInfo]:
    """Returns this worker and the owners, in an order that their names and ranks do not decide."""
    workers = [rpc.get_worker_info()]
    for name in sorted(parts):
        for part in parts[name]:
            refs = part.remote_optimizers if isinstance(part, DistributedOptimizer) else [part]
            workers += [ref.owner() for ref in refs if isinstance(ref, rpc.RRef)]
    return list(dict.fromkeys(workers))


def _ask(part: Any, function: Callable[..., Any], *args: Any) -> Any:
    if isinstance(part, rpc.RRef):
        return rpc.rpc_sync(part.owner(), _apply_to_module, (part, function, args))
    return function(part, *args)


def _apply_to_module(module: rpc.RRef[Any], function: Callable[..., Any], args: Any) -> Any:
    with _Shard._lock:  # No step is half done meanwhile.
        return function(module.local_value(), *args)


def _state_of(part: Any) -> Any:
    state = part.state_dict()
    if isinstance(part, torch.nn.Module):
        # The dictionary itself stays, since it also holds the versions of the submodules.
        state.update({k: v.to("cpu", copy=True) for k, v in state.items() if torch.is_tensor(v)})
    return state


def _restore(part: Any, saved: Any) -> None:
    part.load_state_dict(saved)


def _shapes(state: dict[str, Any]) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in state.items()}


def _shapes_of(module: torch.nn.Module) -> dict[str, Any]:
    return _shapes(module.state_dict())


def _generators() -> tuple[torch.Tensor, list[torch.Tensor]]:
    uses_cuda = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return torch.get_rng_state(), torch.cuda.get_rng_state_all() if uses_cuda else []


def _set_generators(cpu: torch.Tensor, cuda: list[torch.Tensor]) -> None:
    torch.set_rng_state(cpu)
    torch.cuda.set_rng_state_all(cuda[: torch.cuda.device_count()])
