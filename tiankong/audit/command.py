"""`tiankong audit`."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from tiankong.artifacts.layout import list_run_inputs
from tiankong.artifacts.protected import validate_output_path
from tiankong.audit.categories import CategoryTable
from tiankong.audit.output.page import write_page
from tiankong.audit.output.summary import format_preamble, format_summary
from tiankong.audit.output.tables import format_row, iter_finding_rows, iter_matrix_rows
from tiankong.audit.output.wording import DEMONSTRATION_NOTICE
from tiankong.audit.policies import Policy, iter_policies, list_policy_files
from tiankong.audit.results import PolicyAudit, SkippedInput
from tiankong.audit.store import TemporaryStore
from tiankong.config.settings import InferenceSettings
from tiankong.errors import TiankongError
from tiankong.io.log import logger
from tiankong.io.terminal import encode_json_line


def audit_policies(
    policies: list[Path],
    tagger: str | None,
    classifier: str | None,
    reader: str | None,
    question: list[str],
    categories: Path | None,
    format: str,
    html: Path | None,
    demonstration: bool,
    **flags: Any,
) -> None:
    InferenceSettings.create(flags)
    models = [model for model in (tagger, classifier, reader) if model]
    if not models:
        raise TiankongError("at least one of --tagger, --classifier and --reader is required")
    if question and not reader:
        raise TiankongError("--question requires --reader")
    table = CategoryTable(categories)
    files, skipped = list_policy_files(policies)
    if html:
        validate_output_path(html, [*files, table.path, *list_run_inputs(models)])
    with closing(TemporaryStore()) as store:
        if not _store_policies(files, store, skipped):
            raise _build_no_policy_error(policies, skipped)
        for entry in skipped:
            logger.warning(f"{entry['policy']} is skipped: {entry['reason']}")
        from tiankong.audit.auditor import Auditor  # imports torch, so only after the input is validated

        auditor = Auditor(tagger, classifier, reader, categories=table, **flags)
        auditor.is_demonstration |= demonstration

        def iter_policy_audits() -> Iterator[PolicyAudit]:
            audits = auditor.iter_audits(store.iter_values("texts"), question)
            for name, audit in zip(store.iter_values("names"), audits, strict=True):
                policy_audit: PolicyAudit = {"policy": name, **audit}
                if html:
                    store.append("audits", policy_audit)
                yield policy_audit

        for chunk in _iter_output(format, iter_policy_audits(), skipped, table, demonstration=auditor.is_demonstration):
            sys.stdout.write(chunk)
            sys.stdout.flush()
        if html:
            write_page(html, partial(store.iter_values, "audits"), skipped, table)


def _store_policies(files: list[Path], store: TemporaryStore, skipped: list[SkippedInput]) -> int:
    """Append each policy to `store` and each unreadable input to `skipped`. Return the number of policies."""
    policy_count = 0
    for entry in (entry for file in files for entry in iter_policies(file)):
        if isinstance(entry, Policy):
            store.append("names", entry.name)
            store.append("texts", entry.text)
            policy_count += 1
        else:
            skipped.append(entry)
    return policy_count


def _build_no_policy_error(paths: list[Path], skipped: list[SkippedInput]) -> TiankongError:
    if not skipped:
        return TiankongError(f"{paths[0]} contains no file")
    remainder = f" (and {len(skipped) - 1:,} more inputs can't be read)" * (len(skipped) > 1)
    return TiankongError(f"{skipped[-1]['policy']}: {skipped[-1]['reason']}{remainder}")


def _iter_output(
    format: str,
    audits: Iterable[PolicyAudit],
    skipped: list[SkippedInput],
    table: CategoryTable,
    *,
    demonstration: bool,
) -> Iterator[str]:
    if format == "text":
        yield format_preamble(skipped, demonstration=demonstration)
        yield from (format_summary(audit, table) for audit in audits)
    elif format == "json":
        for index, audit in enumerate(audits):  # every line is a policy, so the first one carries the skipped inputs
            yield encode_json_line({**audit, "skipped": [] if index else skipped}).decode()
    else:
        if demonstration:
            logger.warning(DEMONSTRATION_NOTICE)
        rows = iter_finding_rows(audits, skipped) if format == "csv" else iter_matrix_rows(audits, skipped, table)
        yield from map(format_row, rows)
