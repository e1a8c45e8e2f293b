"""Dataclass fields that serve as validated Python arguments and as command-line flags."""

import argparse
import dataclasses
import difflib
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NoReturn, Self, get_args, get_origin, get_type_hints

from tiankong.errors import TiankongError


def flag[T](
    default: T,
    help: str,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    changes_result: bool = True,
) -> T:
    """Declare a setting. With `changes_result=False`, its value may differ when a run is resumed."""
    metadata = {"help": help, "minimum": minimum, "maximum": maximum, "changes_result": changes_result}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass
class Flags:
    """The base class of all settings. Fields may be int, float, bool, str, a Literal or tuple[str, ...]."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls)

    def __post_init__(self) -> None:
        field_types = get_type_hints(type(self))
        for field in dataclasses.fields(self):
            setattr(self, field.name, _validate_value(field, field_types[field.name], getattr(self, field.name)))

    @classmethod
    def create(cls, values: Mapping[str, Any]) -> Self:
        """Return the settings for `values`, rejecting unknown names."""
        for name in values.keys() - cls.get_names():
            matches = difflib.get_close_matches(name, cls.get_names(), n=1)
            raise TiankongError(f"unknown setting {name}" + (f"; did you mean {matches[0]}?" if matches else ""))
        return cls(**values)

    @classmethod
    def get_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser, *, show_defaults: bool = True) -> None:
        """Add one option per field. Omitted options are absent from the parsed namespace."""
        field_types = get_type_hints(cls)
        for field in dataclasses.fields(cls):
            field_type = field_types[field.name]
            help = field.metadata.get("help", "")
            if show_defaults and field.default not in ("", ()):
                help += f" (default: {field.default})"
            options: dict[str, Any]
            if get_origin(field_type) is Literal:
                options = {"choices": get_args(field_type)}
            elif get_origin(field_type) is tuple:
                options = {"nargs": "+", "metavar": "F"}
            elif field_type is bool:
                options = {"action": argparse.BooleanOptionalAction}
            else:
                options = {"type": field_type, "metavar": {int: "N", float: "X"}.get(field_type, "TEXT")}
            parser.add_argument(f"--{field.name}", default=argparse.SUPPRESS, help=help.replace("%", "%%"), **options)

    def get_result_settings(self) -> dict[str, Any]:
        """Return the settings that affect the trained model."""
        fields = dataclasses.fields(self)
        return {field.name: getattr(self, field.name) for field in fields if field.metadata.get("changes_result", True)}


class Parser(argparse.ArgumentParser):
    """Report an invalid flag in one line, and reject abbreviations, which a new flag could make ambiguous."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise TiankongError(f"{message} (see {self.prog} --help)")


def _validate_value(field: dataclasses.Field[Any], field_type: Any, value: Any) -> Any:
    """Return `value` converted to `field_type`, or raise if it has the wrong type or is out of range."""

    def reject(expected: str) -> NoReturn:
        raise TiankongError(f"--{field.name} must be {expected}, got {value!r}")

    if get_origin(field_type) is Literal:
        return value if value in get_args(field_type) else reject("one of " + ", ".join(get_args(field_type)))
    if get_origin(field_type) is tuple:
        paths = [value] if isinstance(value, str | os.PathLike) else value
        if not isinstance(paths, Sequence) or not all(isinstance(path, str | os.PathLike) for path in paths):
            reject("a path or a list of paths")
        return tuple(os.fspath(path) for path in paths)
    if field_type is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if field_type is float and type(value) is int:
        value = float(value)
    if not isinstance(value, field_type) or (field_type is int and isinstance(value, bool)):
        reject(f"of type {field_type.__name__}")
    minimum, maximum = field.metadata.get("minimum"), field.metadata.get("maximum")
    if field_type is float and not math.isfinite(value):
        reject("finite")
    if minimum is not None and value < minimum:
        reject(f"at least {minimum}")
    if maximum is not None and value > maximum:
        reject(f"at most {maximum}")
    return value
