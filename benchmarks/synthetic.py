"""Random backbones and ChID-sized data made from the sample, for offline benchmarks and checks."""

import random
import string
from pathlib import Path
from typing import Any

import torch
import transformers

from tiankong.io.files import write_json_lines
from tiankong.modeling.backbone import suppress_transformers_output
from tiankong.tasks.cloze.data.readers import BLANK

SAMPLE = Path(__file__).resolve().parent.parent / "data" / "sample"
TEXT_TASKS = ["qa", "tag", "classify", "mlm"]
TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
CHID_IDIOM_COUNT = 3848


def get_sample_file(task: str, split: str) -> Path:
    """Return a task's sample file. The privacy sample has no test split, so "test" selects its dev split."""
    if task not in TEXT_TASKS:
        return SAMPLE / f"{split}.jsonl"
    return SAMPLE / "privacy" / f"{'qa_' * (task == 'qa')}{split.replace('test', 'dev')}.jsonl"


def read_sample_characters() -> list[str]:
    text = "".join(path.read_text(encoding="utf-8") for path in SAMPLE.glob("*.json*"))
    return sorted({character for character in text if "一" <= character <= "鿿"})


def save_random_backbone(directory: Path, model_type: str = "bert", **options: Any) -> Path:
    """Save a random masked LM. Like bert-base-chinese's, its vocabulary has no uppercase and no curly quotes."""
    alphanumerics = string.ascii_lowercase + string.digits
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"，。！？：、⋯", *string.punctuation]
    tokens += [*read_sample_characters(), *alphanumerics, *(f"##{character}" for character in alphanumerics)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    config = transformers.AutoConfig.for_model(model_type, **{"vocab_size": len(tokens), "pad_token_id": 0} | options)
    torch.manual_seed(0)
    with suppress_transformers_output():
        transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(directory)
        transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(directory)
    return directory


def write_chid_like_data(directory: Path, passage_count: int, idiom_count: int) -> tuple[Path, Path]:
    """Write a dictionary and passages of random text with ChID's lengths and blank counts. Return both paths."""
    generator, characters = random.Random(0), read_sample_characters()

    def generate_text(length: int) -> str:
        return "".join(generator.choices(characters, k=length))

    words = [generate_text(4) for _ in range(idiom_count)]
    entries = [{"word": word, "explanation": generate_text(generator.randint(8, 42))} for word in words]
    passages = []
    for _ in range(passage_count):
        blank_count = generator.choices([1, 2, 3], [83, 13, 4])[0]
        candidates = [generator.sample(words[:CHID_IDIOM_COUNT], 7) for _ in range(blank_count)]
        content = BLANK.join(generate_text(generator.randint(25, 115)) for _ in range(blank_count + 1))
        passages.append({"content": content, "candidates": candidates, "groundTruth": [row[0] for row in candidates]})
    write_json_lines(directory / "idiom.json", entries)
    write_json_lines(directory / "passages.jsonl", passages)
    return directory / "idiom.json", directory / "passages.jsonl"
