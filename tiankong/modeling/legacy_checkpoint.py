"""Read a `pytorch_model.bin` saved before torch 1.6, which `torch.load(weights_only=True)` rejects."""

import pickle
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import IO, Any

import torch
from torch import Tensor

ALLOWED_GLOBALS: dict[tuple[str, str], Callable[..., Any]] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): torch._utils._rebuild_tensor_v2,
    ("torch._utils", "_rebuild_parameter"): torch._utils._rebuild_parameter,
}


class _TensorUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(
                f"the checkpoint references {f'{module}.{name}'!r}; only tensors are loaded, and no code is run"
            )
        # A pickle can set attributes on what it is given, so it never gets the global itself.
        return partial(ALLOWED_GLOBALS[module, name])


def _load_pickle(file: IO[bytes], **options: Any) -> Any:
    return _TensorUnpickler(file, **options).load()


def load_legacy_state_dict(path: str) -> dict[str, Tensor]:
    """Load the tensors in `path`. Raise `UnpicklingError` if it references a global outside `ALLOWED_GLOBALS`."""
    pickle_module = SimpleNamespace(__name__=__name__, Unpickler=_TensorUnpickler, load=_load_pickle)
    return torch.load(path, map_location="cpu", weights_only=False, pickle_module=pickle_module)
