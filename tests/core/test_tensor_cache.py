import os
from unittest.mock import Mock, patch

import pytest
import torch

from tiankong.core.tensor_cache import load_or_compute_tensor

TENSOR = torch.arange(6.0).view(2, 3).T
CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[:-1],
    "data": lambda content: content[:-1] + b"\x00",
    "dtype": lambda content: content.replace(b"F32", b"I32"),
    "shape": lambda content: content.replace(b"[3,2]", b"[2,3]"),
}


def count_computations(directory, keys):
    compute = Mock(return_value=TENSOR)
    with patch.dict(os.environ, XDG_CACHE_HOME=str(directory)):
        for key in keys:
            torch.testing.assert_close(load_or_compute_tensor("table", key, compute), TENSOR)
    return compute.call_count


def test_each_key_is_computed_once(tmp_path):
    assert count_computations(tmp_path, ["a", ["a", 1], "a", ["a", 1]]) == 2


@pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_corrupt_entry_is_replaced(tmp_path, corrupt):
    count_computations(tmp_path, ["a"])
    [path] = tmp_path.glob("tiankong/*")
    path.write_bytes(corrupt(path.read_bytes()))
    assert count_computations(tmp_path, ["a", "a"]) == 1


def test_unwritable_directory_only_disables_the_cache(tmp_path):
    (tmp_path / "file").touch()
    assert count_computations(tmp_path / "file" / "cache", ["a", "a"]) == 2
