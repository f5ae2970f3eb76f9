"""Reads a publisher's checkpoint into a transformers class, holding about one copy of the weights."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from kvdemo.errors import RequestError
from kvdemo.io.json import read_json

Rename = Callable[[str, Tensor], dict[str, Tensor]]


def tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Each tensor once, in memory of its own, from safetensors or `.bin` files, sharded or not."""
    for file in _weight_files(folder):
        if file.suffix == ".bin":
            shard = torch.load(file, map_location="cpu", weights_only=True)
            while shard:
                yield shard.popitem()
            continue
        with safe_open(file, "pt") as reader:
            names = list(reader.keys())
        for name in names:
            with safe_open(file, "pt") as reader:  # opened anew, or the mapped file would be a second copy
                tensor = reader.get_tensor(name).clone()
            yield name, tensor


def stored_dtype(folder: Path) -> torch.dtype:
    """The narrowest type that holds every weight of the checkpoint exactly. Its config may name another."""
    tensors = (item for file in _weight_files(folder) for item in load_state_dict(str(file), "meta").items())
    dtypes = {tensor.dtype for name, tensor in tensors if tensor.is_floating_point() and "inv_freq" not in name}
    return dtypes.pop() if dtypes in ({torch.bfloat16}, {torch.float16}) else torch.float32


def _weight_files(folder: Path) -> list[Path]:
    for single in ("model.safetensors", "pytorch_model.bin"):
        if (index := folder / f"{single}.index.json").is_file():
            return [folder / name for name in sorted(set(read_json(index)["weight_map"].values()))]
        if (folder / single).is_file():
            return [folder / single]
    raise RequestError(f"{folder} has neither model.safetensors nor pytorch_model.bin, whole or sharded.")


def load_renamed(cls: Any, config: Any, folder: Path, rename: Rename, dtype: torch.dtype | None) -> Any:
    """Without a `dtype`, each tensor keeps the one that `rename` gives it."""
    with init_empty_weights():
        model = cls(config)
    state: dict[str, Tensor] = {}
    for name, tensor in tensors(folder):
        state.update({key: part.to(dtype or part.dtype) for key, part in rename(name, tensor).items()})
    if config.tie_word_embeddings and "model.embed_tokens.weight" in state:
        state["lm_head.weight"] = state["model.embed_tokens.weight"]
    result = model.load_state_dict(state, strict=False, assign=True)
    for kind, names in (("lacks", result.missing_keys), ("has the unexpected", result.unexpected_keys)):
        if names:
            raise RequestError(f"The checkpoint in {folder} {kind} weight {names[0]} ({len(names)} in all).")
    return model.eval()


def split(name: str, fused: str, parts: tuple[str, ...], tensor: Tensor) -> dict[str, Tensor]:
    """Cut a fused projection into equal blocks of rows."""
    return {name.replace(fused, part): rows for part, rows in zip(parts, tensor.chunk(len(parts)), strict=True)}
