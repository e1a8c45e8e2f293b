"""Copies of a BERT in the formats of hfl's checkpoints."""

import shutil

import torch
from safetensors.torch import load_file


def save_legacy_copy(source, output_directory, *, transposed=True, zip_format=False):
    """Copy the model in `source`, with a `pytorch_model.bin` in place of its safetensors file."""
    shutil.copytree(source, output_directory, ignore=shutil.ignore_patterns("*.safetensors"))
    state_dict = load_file(source / "model.safetensors")
    if transposed:
        state_dict = {name: tensor.t().contiguous().t() for name, tensor in state_dict.items()}
    state_dict["cls.predictions.decoder.weight"] = state_dict["bert.embeddings.word_embeddings.weight"]
    torch.save(state_dict, output_directory / "pytorch_model.bin", _use_new_zipfile_serialization=zip_format)
    return output_directory
