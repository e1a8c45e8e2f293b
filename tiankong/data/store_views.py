"""Operations on sequences of examples that load no store into memory."""

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from itertools import chain
from typing import overload

from tiankong.data.examples import Example
from tiankong.data.store import TextStore


class ChainedSequence[T](Sequence[T]):
    """A concatenation that copies nothing. A slice is a list."""

    def __init__(self, *parts: Sequence[T]) -> None:
        self.parts = parts

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> T | list[T]:
        selected = range(len(self))[index]
        if isinstance(selected, range):
            return [self[item_index] for item_index in selected]
        for part in self.parts:
            if selected < len(part):
                break
            selected -= len(part)
        return part[selected]

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(self.parts)


def count_texts(examples: Sequence[Example], texts: Set[str]) -> Counter[str]:
    """Return the number of `examples` with each of `texts`."""
    if isinstance(examples, ChainedSequence):
        return sum((count_texts(part, texts) for part in examples.parts), Counter())
    if isinstance(examples, TextStore):
        return examples.count_texts(texts)
    return Counter(example.text for example in examples if example.text in texts)
