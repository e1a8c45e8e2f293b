"""Time a causal LM's shared-prefix scoring beside a loop with one forward pass for each candidate.

    python benchmarks/causal_lm.py Qwen/Qwen3-0.6B-Base dev_data.txt --passages 100

Both sides have the same parameters, precision and token sequences, and their times include tokenization. The speedup
depends on the blanks' positions, so the sample is stratified by the ratio of the two sides' input tokens. That ratio is
printed for the sample and for the whole file.
"""

import argparse
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from timing import measure_seconds

from tiankong.core.inference import iter_predictions
from tiankong.modeling.shared_prefix import split_common_prefix
from tiankong.tasks.cloze.data.readers import Passage, read_passages
from tiankong.tasks.cloze.models.causal_lm import CausalLM


@torch.no_grad()
def score_naively(model: CausalLM, passages: Sequence[Passage]) -> list[list[float]]:
    """Return the probabilities of each blank's distinct candidates."""
    rows = []
    for passage in passages:
        for sequences in model.iter_sequences(passage):
            scores = []
            for sequence in sequences:
                ids = torch.from_numpy(sequence).to(model.device)
                logits = model.backbone(input_ids=ids[None, :-1], use_cache=False).logits[0]
                scores.append(-F.cross_entropy(logits.float(), ids[1:], reduction="sum"))
            rows.append(torch.stack(scores).softmax(0).tolist())
    return rows


def score_with_shared_prefix(model: CausalLM, passages: Sequence[Passage]) -> list[list[float]]:
    """Return the same rows as `score_naively`, through the prediction loop of `eval` and `predict`."""
    return [
        [row[options.index(idiom)] for idiom in dict.fromkeys(options)]
        for passage, prediction in zip(passages, iter_predictions(model, passages), strict=True)
        for options, row in zip(passage.candidates, prediction["probabilities"], strict=True)
    ]


def count_input_tokens(model: CausalLM, passage: Passage) -> tuple[int, int]:
    """Return the input tokens of the naive loop and of shared-prefix scoring, without padding."""
    naive_count = shared_count = 0
    for sequences in model.iter_sequences(passage):
        naive_count += sum(len(sequence) - 1 for sequence in sequences)
        for group in split_common_prefix(sequences, 0, model.max_microbatch_tokens):
            shared_count += len(group.prefix) + sum(len(suffix) - 1 for suffix in group.suffixes)
    return naive_count, shared_count


def select_sample(token_counts: np.ndarray, sample_size: int) -> np.ndarray:
    """Return the passage indices at evenly spaced quantiles of the token ratio. `token_counts` is [passages, 2]."""
    order = np.argsort(token_counts[:, 0] / token_counts[:, 1], kind="stable")
    return np.array([stratum[len(stratum) // 2] for stratum in np.array_split(order, min(sample_size, len(order)))])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("file")
    parser.add_argument("--passages", type=int, default=100)
    parser.add_argument("--precision", default="auto")
    args = parser.parse_args(arguments)
    model = CausalLM.load(args.model, precision=args.precision)
    all_passages = [passage for passage in read_passages(args.file, labeled=False) if passage.candidates]
    token_counts = np.array([count_input_tokens(model, passage) for passage in all_passages])
    indices = select_sample(token_counts, args.passages)
    passages = [all_passages[index] for index in indices]

    warmup = [Passage("他#idiom#地钻研棋谱。", "", 1, (("废寝忘食", "名列前茅"),), ())]
    score_naively(model, warmup)
    score_with_shared_prefix(model, warmup)
    naive_rows: list[list[float]] = []
    shared_rows: list[list[float]] = []
    naive_seconds = measure_seconds(lambda: naive_rows.extend(score_naively(model, passages)))
    shared_seconds = measure_seconds(lambda: shared_rows.extend(score_with_shared_prefix(model, passages)))

    pairs = [(torch.tensor(a), torch.tensor(b)) for a, b in zip(naive_rows, shared_rows, strict=True)]
    print(f"{args.model}, {model.device.type} in {model.precision}: {len(passages)} passages, {len(pairs)} blanks")
    print(f"naive loop: {naive_seconds:.1f} s; shared prefix: {shared_seconds:.1f} s")
    print(f"speedup: {naive_seconds / shared_seconds:.2f}x")
    sample_ratio, file_ratio = (np.divide(*counts.sum(0)) for counts in (token_counts[indices], token_counts))
    print(f"token ratio: {sample_ratio:.2f} in these passages, {file_ratio:.2f} in the file")
    print(
        f"same answer: {sum(int(a.argmax() == b.argmax()) for a, b in pairs)} of {len(pairs)}; "
        f"max probability difference: {max(float((a - b).abs().max()) for a, b in pairs):.1e}"
    )


if __name__ == "__main__":
    main()
