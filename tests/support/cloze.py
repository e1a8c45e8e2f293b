"""Unbatched inputs for the reference implementations of the cloze models."""

import torch


def list_blanks(passages):
    """Return (passage, blank index, distinct candidates, gold idiom) for each blank."""
    return [
        (passage, blank_index, list(dict.fromkeys(options)), options[answer])
        for passage in passages
        for blank_index, (options, answer) in enumerate(zip(passage.candidates, passage.answers, strict=True))
    ]


def build_masked_input(model, passage, blank_index, mask_count, other_mask_count):
    """Return input ids [1, tokens], and the position of the first mask of `blank_index`."""
    tokenizer = model.text_tokenizer
    chunks = tokenizer.encode(passage.text.split("#idiom#"))
    ids = [tokenizer.cls, *chunks[0]]
    for index, chunk in enumerate(chunks[1:]):
        if index == blank_index:
            start = len(ids)
        ids += [tokenizer.mask] * (mask_count if index == blank_index else other_mask_count) + chunk
    return torch.tensor([[*ids, tokenizer.sep]]), start
