"""Parse the lists and dicts that tools write into the cells of a table."""

import ast
import json
import re
import reprlib
import warnings
from contextlib import suppress
from typing import Any

from tiankong.errors import TiankongError

MAX_CELL_CHARACTERS = 1_000_000
LITERAL_START = re.compile(r"""\s*(?:(?P<list>\[|array\(\[)|\{\s*['"]|\(\s*['"][^,]*,)""")
TOKEN = re.compile(
    r"""(?P<numpy>,\s*(?:dtype=[^()]*|shape=\([\d, ]*\))|(?:np\.\w+|array|list)(?=\())"""
    r"""|[ub]?'(?:[^'\\]|\\.)*+'|[ub]?"(?:[^"\\]|\\.)*+"|[\w.+-]+|\S""",
    re.DOTALL,
)
CONSTANTS = {"nan": "None", "np.True_": "True", "np.False_": "False"}


def parse_list_cell(cell: Any) -> Any:
    """Parse a list or a dict in JSON, Python or NumPy syntax, such as `['a' 'b']`. Return any other value unchanged.

    Tuples, sets and arrays become lists.
    """
    if not isinstance(cell, str) or len(cell) > MAX_CELL_CHARACTERS or not (start := LITERAL_START.match(cell)):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(_convert_numpy_syntax(cell))
        return cell if isinstance(value, str) else json.loads(json.dumps(value, default=_convert_set))
    except ValueError, TypeError, SyntaxError, MemoryError, RecursionError:
        if not start["list"]:
            return cell
        hint = "; NumPy abbreviated it with '...', so export it with tolist()" if " ... " in cell else ""
        raise TiankongError(f"{reprlib.repr(cell)} starts like a list but is not a valid list literal{hint}") from None


def _convert_numpy_syntax(cell: str) -> str:
    """Remove constructors and dtypes, and insert the commas that NumPy omits between items."""
    tokens: list[str] = []
    for match in TOKEN.finditer(cell):
        if not match["numpy"]:
            if tokens and tokens[-1] not in "[{(,:" and match[0] not in "]}),:":
                tokens.append(",")
            tokens.append(CONSTANTS.get(match[0], match[0]))
    return "".join(tokens)


def _convert_set(value: object) -> list[Any]:
    if not isinstance(value, set):
        raise TypeError(f"{type(value).__name__} is not a JSON type")
    return sorted(value)
