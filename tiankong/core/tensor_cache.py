"""Tensors that are slow to compute, cached on disk under a hash of everything that determines them."""

import hashlib
import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from tiankong.artifacts.manifest import read_manifest
from tiankong.artifacts.source import collect_source
from tiankong.core.inference import run_scorer
from tiankong.core.model import AnyModel
from tiankong.io.files import open_atomic_file
from tiankong.io.log import logger
from tiankong.io.paths import get_cache_directory


def load_or_compute_tensor(name: str, key: object, compute: Callable[[], Tensor]) -> Tensor:
    """Return `compute()` on the CPU, from the cache if it has an intact entry for `name` and `key`, a JSON value."""
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]
    path = get_cache_directory() / f"{name}-{digest}.safetensors"
    with suppress(OSError, SafetensorError, ValueError):
        [(checksum, tensor)] = load(path.read_bytes()).items()
        if checksum == hash_tensor(tensor):
            return tensor
    tensor = compute().cpu().contiguous()
    try:
        with open_atomic_file(path, is_shared=True) as file:
            file.write(save({hash_tensor(tensor): tensor}))
    except OSError as error:
        logger.warning(f"can't write the cache file {path}: {error.strerror}")
    return tensor


def build_model_key(model: AnyModel) -> list[object]:
    """Return a JSON value that changes with the model's weights, tokenizer, settings, precision and source code."""
    return [
        hash_tensors(chain(model.parameters(), model.buffers())),
        model.backbone.config.to_json_string(),
        sorted(model.tokenizer.get_vocab().items()),
        str(model.tokenizer.backend_tokenizer.normalizer),
        model.settings.get_result_settings(),
        model.precision,
        type(model).__qualname__,
        collect_source(type(model), run_scorer).sha256,
        read_manifest(),  # the source hash covers only the definitions that differ from it
    ]


def hash_tensors(tensors: Iterable[Tensor]) -> list[str]:
    with ThreadPoolExecutor(torch.get_num_threads()) as executor:  # hashlib releases the GIL
        return list(executor.map(hash_tensor, tensors))


def hash_tensor(tensor: Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
