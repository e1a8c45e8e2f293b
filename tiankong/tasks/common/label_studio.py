"""Label Studio's exports: CSV and JSON-MIN have a flat record for each annotation, and JSON nests them in a task."""

from collections.abc import Collection
from typing import Any

from tiankong.data.examples import get_field

IDENTITY_FIELDS = ("annotation_id", "annotator")
METADATA_FIELDS = (*IDENTITY_FIELDS, "created_at", "updated_at", "lead_time", "agreement")


def is_annotation(field_names: Collection[str]) -> bool:
    return "annotation_id" in field_names or ("annotator" in field_names and "lead_time" in field_names)


def flatten_task(record: Any, *, labeled: bool) -> list[Any]:
    """Return a task's annotations as JSON-MIN has them, which may be none. Any other record is returned as it is."""
    if not isinstance(record, dict):
        return [record]
    if not isinstance(record.get("data"), dict) or "text" in record:
        is_unannotated = is_annotation(record) and all(record.get(key) in (None, "") for key in IDENTITY_FIELDS)
        return [] if labeled and is_unannotated else [record]
    if not labeled:
        return [record["data"]]
    return [
        {**record["data"], "annotation_id": index, **_collect_results(get_field(annotation, list, "result"))}
        for index, annotation in enumerate(get_field(record, list, "annotations"))
        if not (isinstance(annotation, dict) and annotation.get("was_cancelled"))
    ]


def _collect_results(results: list[Any]) -> dict[str, list[Any]]:
    """Return the spans or the choices of each control, by its name."""
    values: dict[str, list[Any]] = {}
    for result in results:
        if get_field(result, str, "type") in ("choices", "labels"):
            value = get_field(result, dict, "value")
            items = get_field(value, list, "choices") if result["type"] == "choices" else [value]
            values.setdefault(str(result.get("from_name", "label")), []).extend(items)
    return values
