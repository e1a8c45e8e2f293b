"""Find and load a pretrained encoder."""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import transformers
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
from torch import Tensor, nn

from tiankong.artifacts.layout import find_model_directory
from tiankong.data.tokenization import PretrainedTokenizer
from tiankong.errors import TiankongError, get_first_line
from tiankong.io.download import configure_hub_mirror, format_error_chain
from tiankong.modeling.architectures import ARCHITECTURES
from tiankong.modeling.encoder import PackedEncoder, get_max_sequence_length
from tiankong.modeling.legacy_checkpoint import load_legacy_state_dict

# A head is those of these modules that the model has, in this order.
LM_HEAD_MODULES = ("cls", "lm_head", "generator_predictions", "generator_lm_head", "head", "decoder", "lm_predictions")
QA_HEAD_MODULES = ("qa_outputs",)
MODERNBERT_QA_HEAD_MODULES = ("head", "drop", "classifier")
HUB_TIMEOUT_SECONDS = 10


def load_tokenizer(source: str) -> PretrainedTokenizer:
    tokenizer = load_pretrained(transformers.AutoTokenizer, source)
    if None in (tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.mask_token_id):
        raise TiankongError(f"{source} is not a masked language model: its tokenizer lacks [CLS], [SEP] or [MASK]")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TiankongError(f"{source} is not supported: its {type(tokenizer).__name__} gives no character offsets")
    return tokenizer


def load_masked_lm(source: str) -> Any:
    """Load an encoder with its LM head. `config.untrained_lm_head` marks a random head, also in later copies."""
    model, missing_keys = load_encoder(transformers.AutoModelForMaskedLM, source)
    encoder_parameters = set(model.base_model.parameters())
    if not _is_trained(encoder_parameters):
        model.config.random_backbone = True  # saved with each run that starts from it, which is then exempt too
    is_pretrained = not getattr(model.config, "random_backbone", False)
    # chinese-roberta-wwm-ext-large was released with a head at its initial values.
    if missing_keys or (is_pretrained and not _is_trained(set(model.parameters()) - encoder_parameters)):
        model.config.untrained_lm_head = True
    return model


def _is_trained(parameters: Iterable[Tensor]) -> bool:
    """Return whether any bias or LayerNorm scale has left its initial value, which is a constant."""
    return any(parameter.ndim == 1 and parameter.min() < parameter.max() for parameter in parameters)


def load_encoder(auto_class: Any, source: str) -> tuple[Any, list[str]]:
    """Call `load_with_head`, and reject a model type that `PackedEncoder` can't run."""
    config = load_pretrained(transformers.AutoConfig, source)
    if type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        raise TiankongError(f"{source} is not a masked language model: its model_type is {config.model_type}")
    model, missing_keys = load_with_head(auto_class, source)
    if config.model_type == "roformer":
        # `from_pretrained` unfreezes the constant rotary table. Freezing it would change the saved optimizer groups.
        model.base_model.encoder.embed_positions.register_forward_hook(lambda _, __, output: output.detach())
    if config.model_type not in ARCHITECTURES:
        try:
            encoder = PackedEncoder(model.base_model, get_max_sequence_length(config))
            with torch.no_grad(), suppress_transformers_output():
                encoder.encode(encoder.pack([range(5, 21), range(5, 14)], [[15], [8]])).view(2, config.hidden_size)
        except Exception as error:  # each architecture raises its own types
            cause = f"{type(error).__name__}: {get_first_line(error)}"
            raise TiankongError(f"{source}: {config.model_type} models are not supported ({cause})") from None
    return model, missing_keys


def load_with_head(auto_class: Any, source: str) -> tuple[Any, list[str]]:
    """Return the model, and the names of the head's parameters that were randomly initialized."""
    model, loading_info = load_pretrained(auto_class, source, dtype=torch.float32, output_loading_info=True)
    missing_keys = sorted(loading_info["missing_keys"])
    if missing_encoder_keys := [key for key in missing_keys if key.startswith(f"{model.base_model_prefix}.")]:
        raise TiankongError(
            f"{source} lacks {len(missing_encoder_keys)} of the encoder's weights, such as {missing_encoder_keys[0]}"
        )
    for parameter in model.parameters():  # checkpoints converted from TensorFlow have transposed strides
        parameter.data = parameter.data.contiguous()
    return model, missing_keys


def has_qa_head(source: str) -> bool:
    return any(
        "QuestionAnswering" in name for name in load_pretrained(transformers.AutoConfig, source).architectures or ()
    )


def get_lm_head(model: Any, *, allow_untrained: bool = False) -> Callable[[Tensor], Tensor]:
    """Return a function from hidden states to logits. A module would register the parameters a second time."""
    modules = [getattr(model, name) for name in LM_HEAD_MODULES if hasattr(model, name)]
    if not modules:
        raise TiankongError(f"the LM head of {model.config.model_type} models is not supported")
    if getattr(model.config, "untrained_lm_head", False) and not allow_untrained:
        raise TiankongError(
            f"{model.name_or_path} has no trained LM head, so its scores would be random; `train mlm` trains one"
        )
    if hasattr(model, "lm_predictions"):  # DeBERTa with `legacy=False`
        return partial(model.lm_predictions, word_embeddings=model.get_input_embeddings())
    return nn.Sequential(*modules).forward


def compute_token_logits(model: Any, hidden_states: Tensor, token_ids: Tensor) -> Tensor:
    """Return the LM head's logits of `token_ids` alone: [..., tokens]. A tested head computes no others."""
    if model.config.model_type not in ARCHITECTURES or hasattr(model, "lm_predictions"):
        return get_lm_head(model)(hidden_states).index_select(-1, token_ids)
    head = nn.Sequential(*(getattr(model, name) for name in LM_HEAD_MODULES if hasattr(model, name)))
    decoder_parameters = set(model.get_output_embeddings().parameters())
    rows = {
        name: parameter.index_select(0, token_ids)
        for name, parameter in head.named_parameters()
        if parameter in decoder_parameters
    }
    return torch.func.functional_call(head, rows, hidden_states)


def get_qa_head(model: Any) -> Callable[[Tensor], Tensor]:
    """Return a function from hidden states to start and end logits."""
    names = MODERNBERT_QA_HEAD_MODULES if model.config.model_type == "modernbert" else QA_HEAD_MODULES
    if not all(hasattr(model, name) for name in names):
        raise TiankongError(f"the QA head of {model.config.model_type} models is not supported")
    return nn.Sequential(*(getattr(model, name) for name in names)).forward


@contextmanager
def suppress_transformers_output() -> Iterator[None]:
    """Silence the loading reports, which `load_with_head` checks itself."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda create_bar, args, options: create_bar(*args, **{**options, "disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def load_pretrained(auto_class: Any, source: str, **options: Any) -> Any:
    """Load from a directory or the cache, and from the hub only if the files are in neither."""

    def load_files(name: str, *, local_files_only: bool) -> Any:
        with suppress(pickle.UnpicklingError):
            loaded = auto_class.from_pretrained(
                name, local_files_only=local_files_only, trust_remote_code=False, **options
            )
            # Given a config and no vocabulary, transformers makes a tokenizer of the special tokens alone.
            if auto_class is transformers.AutoTokenizer and len(loaded) <= len(loaded.all_special_ids):
                raise OSError("it has no vocabulary file")
            return loaded
        return _load_legacy_model(auto_class, name, **options)

    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # or transformers calls the hub from a thread
    configure_hub_mirror()
    directory = find_model_directory(source)
    try:
        with suppress_transformers_output():
            if directory:
                return load_files(str(directory), local_files_only=True)
            with suppress(OSError, ValueError):
                return load_files(source, local_files_only=True)
            _validate_hub_model(source)
            return load_files(source, local_files_only=False)
    except TiankongError:
        raise
    except Exception as error:  # each file format and each HTTP client raises its own types
        raise TiankongError(f"can't load the model {source}: {format_error_chain(error)}") from None


def _load_legacy_model(auto_class: Any, name: str, **options: Any) -> Any:
    """Load a model whose `pytorch_model.bin` is on disk and was rejected by `torch.load(weights_only=True)`."""
    path = transformers.utils.cached_file(name, transformers.utils.WEIGHTS_NAME, local_files_only=True)
    config = transformers.AutoConfig.from_pretrained(name, local_files_only=True, trust_remote_code=False)
    with torch.device("meta"):  # only a concrete class takes a `state_dict` instead of a name
        model_class = type(auto_class.from_config(config, trust_remote_code=False))
    model, loading_info = model_class.from_pretrained(
        None, config=config, state_dict=load_legacy_state_dict(path), **options
    )
    model.name_or_path = model.config.name_or_path = name
    return model, loading_info


def _validate_hub_model(name: str) -> None:
    """Send one request with a short timeout, since a download would retry for minutes."""
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=HUB_TIMEOUT_SECONDS)
    except Exception as error:
        raise TiankongError(
            f"can't find the model {name}: it is not a directory, not in the cache, and not available from "
            f"{constants.ENDPOINT} ({format_error_chain(error)}). Check the name, or set HF_ENDPOINT to a mirror"
        ) from None
