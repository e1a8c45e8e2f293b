"""The tested backbone families, and where transformers keeps their modules."""

from typing import Any, NamedTuple

from torch import nn


class Architecture(NamedTuple):
    is_packable: bool  # whether `run_layer` computes its layers; otherwise its own forward pass runs, padded
    layers_path: str = "encoder.layer"
    final_norm_paths: tuple[str, ...] = ()  # a pre-LayerNorm model normalizes the last layer's output


ARCHITECTURES = {  # by `config.model_type`
    "bert": Architecture(is_packable=True),
    "electra": Architecture(is_packable=True),
    "ernie": Architecture(is_packable=True),
    "megatron-bert": Architecture(is_packable=True, final_norm_paths=("encoder.ln",)),
    "roberta": Architecture(is_packable=True),
    "xlm-roberta": Architecture(is_packable=True),
    "deberta-v2": Architecture(is_packable=False),
    "modernbert": Architecture(is_packable=False, layers_path="layers", final_norm_paths=("final_norm",)),
    "roformer": Architecture(is_packable=False),
}


def get_layers(base_model: Any) -> nn.ModuleList:
    return base_model.get_submodule(ARCHITECTURES[base_model.config.model_type].layers_path)


def get_final_norms(base_model: Any) -> list[nn.Module]:
    return list(map(base_model.get_submodule, ARCHITECTURES[base_model.config.model_type].final_norm_paths))


def get_constant_parameters(base_model: Any) -> set[nn.Parameter]:
    """Return the parameters that require a gradient but never get one, and so must not decay."""
    return {base_model.encoder.embed_positions.weight} if base_model.config.model_type == "roformer" else set()
