"""Policies and checkpoints, in the format of tensor_file.h, so that either learner opens them."""

import io
import os
import pathlib

import torch
from messages import Weights


def write_atomically(path: pathlib.Path, contents: bytes) -> None:
    """A crash leaves the earlier file whole."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_tensors(path: pathlib.Path, tensors: Weights) -> None:
    contents = io.BytesIO()
    torch.save(tuple(tensors.items()), contents)
    write_atomically(path, contents.getvalue())


def read_tensors(path: pathlib.Path) -> Weights:
    """The OSError or ValueError gives the cause."""
    with path.open("rb") as file:
        try:
            return {str(name): tensor.detach() for name, tensor in torch.load(file)}
        except Exception as error:  # Its type depends on where the damage is.
            raise ValueError("it is damaged, or is not a file of this example") from error


def tensor_named(tensors: Weights, name: str) -> torch.Tensor:
    if name not in tensors:
        raise ValueError(f"it has no tensor {name}")
    return tensors[name]


def copy_tensors(saved: Weights, into: Weights) -> None:
    """Raises a ValueError if `saved` lacks a tensor, or has it in another shape."""
    for name, tensor in into.items():
        found = tensor_named(saved, name)
        if found.shape != tensor.shape:
            raise ValueError(
                f"it is for another model: {name} has the shape {list(found.shape)}, "
                f"not {list(tensor.shape)}"
            )
        tensor.detach().copy_(found)
