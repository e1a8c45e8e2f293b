"""A frozen backbone's hidden states on disk, keyed by its weights and by each input.

A cache is a directory of immutable shards, each written atomically. So a kill loses one shard at most, and ranks and
runs share a cache without a lock. A shard is its uint64 keys, then a float16 record for each key.
"""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable, Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tiankong.core.inference import get_scoring_tokens
from tiankong.core.model import AnyModel
from tiankong.data.batching import move_to_device, split_by_tokens
from tiankong.errors import TiankongError
from tiankong.io.files import open_atomic_file
from tiankong.io.log import create_progress_bar
from tiankong.io.paths import get_cache_directory

SHARD_SIZE = 1024  # records: about 30 s of work on two cores
KEY_BYTES = 8


class Prompt(NamedTuple):
    ids: Sequence[int] | np.ndarray
    positions: Sequence[int]  # whose hidden states are kept

    @property
    def key(self) -> int:
        content = np.concatenate([self.ids, [-1], self.positions], dtype="<i8").tobytes()
        return int.from_bytes(hashlib.blake2b(content, digest_size=KEY_BYTES).digest())


def get_feature_directory(model: AnyModel, cache_dir: str) -> Path:
    """Return a directory that is named by a hash of what determines a prompt's hidden states."""
    config = model.backbone.config.to_diff_dict() | {"transformers_version": None, "_name_or_path": None}
    digest = hashlib.sha256(json.dumps([config, model.precision], sort_keys=True, default=str).encode())
    for parameter in model.backbone.base_model.parameters():
        digest.update(parameter.detach().cpu().contiguous().numpy().data)
    return get_cache_directory(cache_dir) / "features" / digest.hexdigest()[:24]


class FeatureCache:
    def __init__(self, directory: Path, shape: tuple[int, ...]) -> None:
        self.directory, self.shape = directory, shape
        self.record_bytes = 2 * math.prod(shape)
        self.load_index()

    def load_index(self) -> None:
        """Read the keys of the current shards. A truncated shard is ignored, so its prompts are encoded again."""
        self._paths: list[Path] = []
        keys, shards, offsets = [np.empty(0, "<u8")], [np.empty(0, int)], [np.empty(0, int)]
        for path in sorted(self.directory.glob("*.shard")):
            count, remainder = divmod(path.stat().st_size, KEY_BYTES + self.record_bytes)
            if not remainder and path.stem.endswith(f"-{count}"):
                keys.append(np.fromfile(path, "<u8", count))
                shards.append(np.full(count, len(self._paths)))
                offsets.append(count * KEY_BYTES + np.arange(count) * self.record_bytes)
                self._paths.append(path)
        self._keys, indices = np.unique(np.concatenate(keys), return_index=True)
        self._shards, self._offsets = np.concatenate(shards)[indices], np.concatenate(offsets)[indices]

    def __contains__(self, key: int) -> bool:
        index = self._keys.searchsorted(np.uint64(key))
        return bool(index < len(self._keys) and self._keys[index] == key)

    def read_records(self, prompts: Sequence[Prompt]) -> Tensor:
        """Return [prompts, *shape] in float16. The files aren't mapped, so that resident memory stays constant."""
        records = np.empty((len(prompts), *self.shape), "<f2")
        for record, key in zip(records, (prompt.key for prompt in prompts), strict=True):
            try:
                if key not in self:
                    raise FileNotFoundError
                index = self._keys.searchsorted(np.uint64(key))
                with self._paths[self._shards[index]].open("rb", buffering=0) as file:
                    os.preadv(file.fileno(), [record.data], self._offsets[index])
            except FileNotFoundError:
                raise TiankongError(f"{self.directory} was deleted during the run; the same command resumes") from None
        return torch.from_numpy(records)

    def encode_missing(
        self, model: AnyModel, prompts: Iterable[Prompt], prompt_count: int, pool: Callable[[Tensor], Tensor]
    ) -> None:
        """Add a record for each prompt that has none. `pool` maps hidden states [positions, hidden] to a record."""
        with create_progress_bar(f"encoding {self.directory.name}", prompt_count) as bar:

            def is_missing(prompt: Prompt) -> bool:
                bar.update()
                return prompt.key not in self

            for shard in batched(filter(is_missing, prompts), SHARD_SIZE, strict=False):
                self.write_shard(shard, encode_prompts(model, shard, pool))
        self.load_index()

    def write_shard(self, prompts: Sequence[Prompt], records: Tensor) -> None:
        keys = np.array([prompt.key for prompt in prompts], "<u8").tobytes()
        path = self.directory / f"{hashlib.sha256(keys).hexdigest()[:16]}-{len(prompts)}.shard"
        with open_atomic_file(path, is_shared=True) as file:
            file.write(keys)
            file.write(records.numpy().tobytes())


@torch.no_grad()
def encode_prompts(model: AnyModel, prompts: Sequence[Prompt], pool: Callable[[Tensor], Tensor]) -> Tensor:
    """Return each prompt's pooled hidden states, without dropout, in float16 on the CPU."""
    model.eval()
    lengths, records = [len(prompt.ids) for prompt in prompts], dict[int, Tensor]()
    order = sorted(range(len(prompts)), key=lengths.__getitem__)
    with model.autocast():
        for indices in split_by_tokens(order, lengths.__getitem__, get_scoring_tokens(model)):
            ids, positions = zip(*(prompts[index] for index in indices), strict=True)
            batch = move_to_device(model.encoder.pack(ids, positions), model.device)
            hidden_states = model.encoder.encode(batch).float().cpu()
            records |= zip(indices, map(pool, hidden_states.split(list(map(len, positions)))), strict=True)
    return torch.stack([records[index] for index in range(len(prompts))]).half()
