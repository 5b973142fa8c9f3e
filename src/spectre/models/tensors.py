"""Finds the files that hold a model's weights, and reads their tensors one at a time."""

import pickle
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from spectre.errors import SetupError
from spectre.models.files import ModelFiles, one_line, read_json

if TYPE_CHECKING:
    from torch import Tensor

_INDEX = ".index.json"
# In transformers' order, which matters when an older save has been left in the folder.
_NAMES = (
    "model.safetensors",
    "model.safetensors" + _INDEX,
    "pytorch_model.bin",
    "pytorch_model.bin" + _INDEX,
)
_DOWNLOADS_AT_ONCE = 8


def find_weights(files: ModelFiles, named: str | None) -> list[Path]:
    """`named` is the file that the config names in place of the usual ones, if it does."""
    for name in [named] if named else _NAMES:
        if path := files.find(name):
            return _shards(files, path) if name.endswith(_INDEX) else [path]
    raise files.missing(named or "model.safetensors or pytorch_model.bin, whole or in shards")


def _shards(files: ModelFiles, index: Path) -> list[Path]:
    shard_of = read_json(index).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(s, str) for s in shard_of.values()):
        raise SetupError(f"{index} has no weight_map from tensors to files")

    def find(name: str) -> Path:
        if path := files.find(name):
            return path
        raise files.missing(name)

    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        return list(pool.map(find, sorted(set(shard_of.values()))))


def read_tensors(paths: list[Path], prefix: str = "") -> Iterator[tuple[str, "Tensor"]]:
    """Those whose names have the prefix, under the rest of their names."""
    for path in paths:
        read = _read_safetensors if path.suffix == ".safetensors" else _read_torch
        for name, tensor in read(path):
            if name.startswith(prefix):
                yield name.removeprefix(prefix), tensor


def _read_safetensors(path: Path) -> Iterator[tuple[str, "Tensor"]]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118 - not a dict
                yield name, tensors.get_tensor(name)
    except SafetensorError as error:
        raise SetupError(f"{path} is damaged: {error}") from None
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error}") from None


def _read_torch(path: Path) -> Iterator[tuple[str, "Tensor"]]:
    import torch

    try:
        # `weights_only` keeps the file from running code. Only the zip format can be mapped.
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:  # its own text advises loading the file unsafely
        raise SetupError(f"{path} is damaged, or holds more than tensors") from None
    except Exception as error:  # torch raises many kinds for a bad file
        raise SetupError(f"{path} is damaged: {one_line(error)}") from None
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise SetupError(f"{path} does not hold tensors by name")
    yield from ((name, tensor.detach()) for name, tensor in tensors.items())
