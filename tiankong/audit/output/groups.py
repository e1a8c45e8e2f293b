"""Group a policy's mentions by item and by category."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from tiankong.audit.categories import CategoryTable
from tiankong.audit.results import Mention


@dataclass
class Item:
    name: str
    is_sensitive: bool
    spellings: list[str]
    sentence_indices: list[int]


def list_categories(table: CategoryTable) -> list[str | None]:
    """Return the table's categories in order, and then None for the uncategorized items."""
    return [*dict.fromkeys(entry.category for entry in table.entries), None]


def group_mentions(mentions: Iterable[Mention], table: CategoryTable) -> dict[str | None, list[Item]]:
    """Return the items of each category that has any, in the order of `list_categories`."""
    groups: dict[str | None, dict[str, list[Mention]]] = {key: defaultdict(list) for key in list_categories(table)}
    for mention in mentions:
        groups[mention["category"]][mention["name"]].append(mention)
    return {category: list(map(_build_item, items.values())) for category, items in groups.items() if items}


def _build_item(mentions: list[Mention]) -> Item:
    return Item(
        mentions[0]["name"],
        any(mention["sensitive"] for mention in mentions),
        list(dict.fromkeys(mention["item"] for mention in mentions)),
        sorted({mention["sentence_index"] for mention in mentions}),
    )
