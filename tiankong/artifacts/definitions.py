"""Parse Python source into named definitions, without comments, docstrings or formatting."""

import ast
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

Definitions = dict[str, list[ast.stmt]]  # for each name, the statements that bind or mutate it
Reference = tuple[str, ...]  # a dotted name

# Keys for the statements that bind no name but take effect on import.
PATCHES = "<patches>"  # assignments to an attribute of an imported object
CALLS = "<calls>"
STAR_IMPORTS = "*"

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
NAMED_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
MUTATING_METHODS = {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "sort", "update"}
MAIN_GUARD = "__name__ == '__main__'"


@cache
def parse_source(source: bytes | str) -> ast.Module:
    """Return the syntax tree without docstrings. Callers share it and must not mutate it."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *NAMED_SCOPES)):
            node.body = [statement for statement in node.body if not _is_constant(statement)] or [ast.Pass()]
    return tree


@cache
def index_definitions(*scopes: ast.AST) -> Definitions:
    """Index the statements of nested `scopes`, outermost first. Loop variables are not definitions."""
    statements = [pair for scope in scopes for pair in _flatten(getattr(scope, "body", [])) if pair[0] not in scopes]
    imports = [statement for statement, _ in statements if isinstance(statement, ast.Import | ast.ImportFrom)]
    imported_names = {name for statement in imports for name in _iter_bound_names(statement)}
    definitions: Definitions = defaultdict(list)
    for statement, is_guarded in statements:
        mutated_names = set(_iter_mutated_names(statement))
        names = set(_iter_bound_names(statement)) | (mutated_names - imported_names)
        if isinstance(statement, ast.Assign | ast.AugAssign) and mutated_names & imported_names:
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            if any(isinstance(target, ast.Attribute) for target in targets):
                names.add(PATCHES)
        elif isinstance(statement, ast.Expr) and not is_guarded:
            names.add(CALLS)
        for name in names:
            definitions[name].append(statement)
    return dict(definitions)


def hash_statements(statements: Iterable[ast.AST]) -> str:
    return hashlib.sha256("\n".join(map(_unparse, statements)).encode()).hexdigest()[:16]


def find_class_scopes(node: ast.AST, qualified_name: list[str]) -> list[ast.AST]:
    """Return the statements that enclose a class, from `node` down to the class itself. Empty if it is absent."""
    if not qualified_name:
        return [node]
    for child in reversed(list(ast.iter_child_nodes(node))):
        if isinstance(child, ast.expr) or (isinstance(child, NAMED_SCOPES) and child.name != qualified_name[0]):
            continue
        if scopes := find_class_scopes(child, qualified_name[isinstance(child, NAMED_SCOPES) :]):
            return [node, *scopes]
    return []


@cache
def find_references(statement: ast.AST) -> frozenset[Reference]:
    """Return the dotted names that `statement` reads from the scope around it."""
    return frozenset(_iter_references(statement, frozenset()))


@cache
def find_imports(statement: ast.AST) -> list[ast.Import | ast.ImportFrom]:
    return [node for node in ast.walk(statement) if isinstance(node, ast.Import | ast.ImportFrom)]


@cache
def _unparse(statement: ast.AST) -> str:
    return ast.unparse(statement)


def _is_constant(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _flatten(body: list[ast.stmt], is_guarded: bool = False) -> Iterator[tuple[ast.stmt, bool]]:
    """Yield each statement and whether it is under a guard, with one import statement for each imported name."""
    for statement in body:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) in (MAIN_GUARD, "TYPE_CHECKING"):
            yield from _flatten(statement.body, True)
            yield from _flatten(statement.orelse, is_guarded)
        elif isinstance(statement, ast.Import):
            yield from ((ast.Import([alias]), is_guarded) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            for alias in statement.names:
                yield ast.ImportFrom(statement.module, [alias], statement.level), is_guarded
        else:
            yield statement, is_guarded


def _walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Walk `node` without entering nested scopes or loop targets."""
    yield node
    if not isinstance(node, (ast.ClassDef, *FUNCTIONS, *COMPREHENSIONS)):
        for child in ast.iter_child_nodes(node):
            if not (isinstance(node, ast.For) and child is node.target):
                yield from _walk_scope(child)


def _iter_bound_names(statement: ast.AST) -> Iterator[str]:
    for node in _walk_scope(statement):
        if isinstance(node, NAMED_SCOPES):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def _iter_mutated_names(statement: ast.AST) -> Iterator[str]:
    for node in _walk_scope(statement):
        if isinstance(node, ast.Attribute | ast.Subscript) and (
            not isinstance(node.ctx, ast.Load) or getattr(node, "attr", "") in MUTATING_METHODS
        ):
            while isinstance(node, ast.Attribute | ast.Subscript):
                node = node.value
            if isinstance(node, ast.Name):
                yield node.id


def _iter_references(node: ast.AST, local_names: frozenset[str]) -> Iterator[Reference]:
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        if isinstance(node.ctx, ast.Load) and node.id not in local_names:
            yield (node.id, *attributes)
        return
    inner_names = local_names
    if isinstance(node, (*FUNCTIONS, *COMPREHENSIONS)):
        nodes = list(ast.walk(node))
        inner_names |= {child.arg for child in nodes if isinstance(child, ast.arg)}
        inner_names |= {child.id for child in nodes if isinstance(child, ast.Name) and type(child.ctx) is ast.Store}
        inner_names -= {name for child in nodes if isinstance(child, ast.Global) for name in child.names}
    for child in ast.iter_child_nodes(node):
        # Default values are evaluated outside the function.
        yield from _iter_references(child, local_names if isinstance(child, ast.arguments) else inner_names)
