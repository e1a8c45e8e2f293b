"""Identify and load a pretrained causal LM."""

import inspect
import sys
from itertools import takewhile

import torch
import transformers

from tiankong.data.tokenization import PretrainedTokenizer
from tiankong.errors import TiankongError, get_first_line
from tiankong.modeling.backbone import load_pretrained, suppress_transformers_output
from tiankong.modeling.encoder import Backbone, BackboneConfig
from tiankong.modeling.shared_prefix import PADDING, PrefixBatch, compute_log_likelihoods, get_cache_parameter
from tiankong.runtime.device import DTYPES, select_precision


def is_causal_lm(source: str) -> bool:
    """Return whether `source` is a decoder-only model. Encoders such as BERT have a causal class too."""
    config = load_pretrained(transformers.AutoConfig, source)
    return (
        type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
        and not config.is_encoder_decoder
    )


def load_causal_lm(source: str, precision: str, device: torch.device) -> tuple[Backbone, PretrainedTokenizer]:
    """Load the model onto `device`, with its parameters in the dtype that `precision` selects."""
    config = load_pretrained(transformers.AutoConfig, source)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if get_cache_parameter(model_class) not in inspect.signature(model_class.forward).parameters:
        raise TiankongError(f"{source} is not supported: {config.model_type} models have no key-value cache")
    tokenizer = load_pretrained(transformers.AutoTokenizer, source)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TiankongError(f"{source} is not supported: its {type(tokenizer).__name__} has no `tokenizers` backend")
    dtype = select_parameter_dtype(precision, device, config.dtype)
    model, loading_info = load_pretrained(
        transformers.AutoModelForCausalLM, source, dtype=dtype, output_loading_info=True
    )
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise TiankongError(f"{source} lacks {len(missing_keys)} of the causal LM's weights, such as {missing_keys[0]}")
    # Given several tokens, such a layer can restart from a zero state instead of the cached one, with no error.
    if any(hasattr(module, "ssm_state_size") for module in model.modules()):
        raise TiankongError(f"{source} is not supported: {config.model_type} models have state-space layers")
    # A multimodal config nests this limit, and a model with ALiBi has none.
    model.config.max_position_embeddings = getattr(config.get_text_config(), "max_position_embeddings", sys.maxsize)
    try:
        model.to(device)
    except torch.OutOfMemoryError:
        gigabytes = model.get_memory_footprint() / 1e9
        raise TiankongError(f"out of memory: {source} needs {gigabytes:.1f} GB on {device} in {dtype}") from None
    _validate_cache_reuse(model)
    return model, tokenizer


def _validate_cache_reuse(model: Backbone) -> None:
    """Reject an architecture that can't continue a padded prefix from its cache."""
    tensors = (torch.tensor(ids, device=model.device) for ids in ([[PADDING, 1], [1, 2]], [[3, 4, 5]] * 3, [0, 1, 1]))
    prefixes, suffixes, group_indices = tensors
    try:
        with torch.no_grad(), suppress_transformers_output():
            compute_log_likelihoods(model, PrefixBatch(prefixes, suffixes, group_indices, [0, 1, 2]))
    except Exception as error:  # each architecture raises its own types
        cause = f"{type(error).__name__}: {get_first_line(error)}"
        raise TiankongError(
            f"can't score with {model.name_or_path}, a {model.config.model_type} model ({cause})"
        ) from None


def select_parameter_dtype(precision: str, device: torch.device, checkpoint_dtype: torch.dtype | None) -> torch.dtype:
    """With `auto` on a GPU, keep an fp16 checkpoint in fp16, since bf16 would round its parameters."""
    if precision == "auto" and device.type == "cuda" and checkpoint_dtype == torch.float16:
        return torch.float16
    return DTYPES[select_precision(precision, device)]


def get_start_tokens(tokenizer: PretrainedTokenizer, config: BackboneConfig) -> list[int]:
    """Return the special tokens that the tokenizer puts before a text, or else the model's document separator."""
    encoding = tokenizer("0", return_special_tokens_mask=True)
    if special_count := len(list(takewhile(bool, encoding["special_tokens_mask"]))):
        return encoding["input_ids"][:special_count]
    config_bos = getattr(config.get_text_config(), "bos_token_id", None)
    for token in (tokenizer.bos_token_id, config_bos, tokenizer.eos_token_id):
        if token is not None:
            return [token]
    raise TiankongError(f"{config.name_or_path} has no bos_token or eos_token to condition a passage's first token on")
