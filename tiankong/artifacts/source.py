"""Find the source that determines a run's result: the user's definitions, and the package's edited ones."""

import ast
import hashlib
import inspect
import json
import site
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from textwrap import dedent
from types import FunctionType

from tiankong.artifacts.classes import (
    PACKAGE_DIRECTORY,
    PACKAGE_NAME,
    get_class_file,
    is_package_class,
    is_root_file,
    list_package_files,
)
from tiankong.artifacts.definitions import (
    CALLS,
    PATCHES,
    STAR_IMPORTS,
    Definitions,
    Reference,
    find_class_scopes,
    find_imports,
    find_references,
    hash_statements,
    index_definitions,
    parse_source,
)
from tiankong.artifacts.manifest import read_manifest
from tiankong.errors import TiankongError

LIBRARY_DIRECTORIES = [
    Path(directory).resolve()
    for directory in (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
]
SCALARS = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Source:
    sha256: str  # of the empty string for a built-in model in an unedited package
    is_package_edited: bool
    files: dict[str, bytes]  # the content of each file that contributes to the hash, by its relative path


@dataclass(eq=False)
class _Module:
    package: str
    path: Path
    content: bytes
    definitions: Definitions


def collect_source(model_class: type, train: Callable[..., object]) -> Source:
    """Follow names and imports from `model_class` and from `train`, the function that trains it."""
    graph = _SourceGraph()
    for cls in model_class.__mro__:
        graph.visit_class(cls, include_library=cls is model_class)
    graph.visit_import(train.__module__, (train.__name__,))
    # Paths stay out of the hash, so that moving a file or a checkout doesn't change it.
    digest = hashlib.sha256("".join(sorted(graph.hashes)).encode()).hexdigest()
    return Source(digest, graph.is_package_edited, graph.files)


def get_git_commit(model_class: type) -> str | None:
    """Return HEAD of the repository that holds `model_class`, or else of the package's checkout."""
    for path in (get_class_file(model_class), PACKAGE_DIRECTORY.resolve() / "__init__.py"):
        if path and not _is_installed(path):
            with suppress(OSError, subprocess.CalledProcessError):
                command = ["git", "-C", str(path.parent), "rev-parse", "HEAD"]
                return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    return None


class _SourceGraph:
    def __init__(self) -> None:
        self.hashes: set[str] = set()
        self.files: dict[str, bytes] = {}
        self.is_package_edited = False
        self._manifest = read_manifest()
        self._modules: dict[Path, _Module] = {}
        self._visited: set[tuple[object, Reference | None]] = set()

    def visit_class(self, cls: type, *, include_library: bool) -> None:
        path = get_class_file(cls)
        if path is None:
            self._visit_interactive_class(cls)
            return
        if _is_library(path) and not include_library:
            return
        namespace = vars(sys.modules[cls.__module__])
        module = self._read_module(namespace.get("__package__") or "", path)
        qualified_name = [name for name in cls.__qualname__.split(".") if name != "<locals>"]
        tree = parse_source(module.content)
        *scopes, _ = find_class_scopes(tree, qualified_name) or [tree, tree]
        if len(scopes) > 1:
            module.definitions = index_definitions(*scopes)
        # A script's top-level calls start its runs. They don't define its model.
        self._register_module(module, include_calls=path in list_package_files())
        self._visit_name(module, (cls.__name__,))
        if not is_package_class(cls):
            # Loop variables and a factory's arguments have no definition, so their values count.
            names = {
                reference[0] for owner, reference in self._visited if owner is module and reference
            } - module.definitions.keys()
            values = {name: namespace[name] for name in names if name in namespace}
            if len(qualified_name) > 1:
                values |= _get_closure_values(cls) | dict(vars(cls))
            for name, value in values.items():
                if isinstance(value, SCALARS) and not name.startswith("__"):
                    self.hashes.add(json.dumps([name, value]))

    def visit_import(self, module_name: str, attributes: Reference | None) -> None:
        """Visit `attributes` of a module: all of the module if empty, and only its import-time effects if None."""
        if (module_name, attributes) in self._visited:
            return
        self._visited.add((module_name, attributes))
        spec = _find_module_spec(module_name)
        if spec is None:
            return
        if attributes and spec.submodule_search_locations and _find_module_spec(f"{module_name}.{attributes[0]}"):
            self.visit_import(f"{module_name}.{attributes[0]}", attributes[1:])
        if not spec.origin or not spec.origin.endswith(".py"):
            return
        path = Path(spec.origin).resolve()
        if _is_library(path):
            return
        if path not in self._modules:
            self._register_module(self._read_module(spec.parent or "", path), include_calls=True)
        module = self._modules[path]
        if attributes is not None:
            for reference in [attributes] if attributes else [(name,) for name in module.definitions]:
                self._visit_name(module, reference)

    def _read_module(self, package: str, path: Path) -> _Module:
        content = path.read_bytes()
        try:
            return _Module(package, path, content, index_definitions(parse_source(content)))
        except SyntaxError as error:
            raise TiankongError(f"{path}, line {error.lineno}: {error.msg}") from None

    def _register_module(self, module: _Module, *, include_calls: bool) -> None:
        self._modules.setdefault(module.path, module)
        for name in (PATCHES, CALLS) if include_calls else (PATCHES,):
            self._visit_name(module, (name,))
        if module.path not in list_package_files() or is_root_file(module.path):
            # A user's module may be imported for its effects alone.
            for statement in (statement for group in module.definitions.values() for statement in group):
                if isinstance(statement, ast.Import | ast.ImportFrom):
                    for module_name, attributes in _resolve_import(module, statement):
                        for name in (module_name, ".".join([module_name, *attributes])):
                            if name.partition(".")[0] != PACKAGE_NAME:
                                self.visit_import(name, None)

    def _visit_name(self, module: _Module, reference: Reference) -> None:
        if (module, reference) in self._visited:
            return
        self._visited.add((module, reference))
        name = reference[0]
        if name not in module.definitions:
            for statement in module.definitions.get(STAR_IMPORTS, []):
                for node in find_imports(statement):
                    for module_name, _ in _resolve_import(module, node):
                        self.visit_import(module_name, reference)
            return
        self._record_definition(module, name)
        for statement in module.definitions[name]:
            is_import = isinstance(statement, ast.Import | ast.ImportFrom)
            for node in find_imports(statement):
                for module_name, attributes in _resolve_import(module, node):
                    if is_import and isinstance(node, ast.Import) and not node.names[0].asname:
                        module_name = name  # `import a.b` binds `a`
                    self.visit_import(module_name, attributes + (reference[1:] if is_import else ()))
            for dependency in find_references(statement):
                self._visit_name(module, dependency)

    def _record_definition(self, module: _Module, name: str) -> None:
        digest = hash_statements(module.definitions[name])
        if file_name := list_package_files().get(module.path):
            released_digest = self._manifest.get(file_name, {}).get(name)
            if released_digest == digest:
                return
            is_root = is_root_file(module.path)
            # A definition that is added to a root model file is the user's own, as in any other file.
            self.is_package_edited |= not is_root or released_digest is not None or name in (PATCHES, CALLS)
            file_name = module.path.name if is_root else f"{PACKAGE_NAME}/{file_name}"
        else:
            file_name = "/".join([*filter(None, module.package.split(".")), module.path.name])
        self.hashes.add(digest)
        self.files[file_name] = module.content

    def _visit_interactive_class(self, cls: type) -> None:
        """A class from a notebook or a prompt has no file, but the interpreter keeps its methods' source."""
        for function in _list_methods(cls):
            with suppress(OSError, SyntaxError):
                self.hashes.add(hash_statements([parse_source(dedent(inspect.getsource(function)))]))


def _resolve_import(module: _Module, node: ast.Import | ast.ImportFrom) -> Iterable[tuple[str, Reference]]:
    """Return the absolute module name and the attribute of each name that `node` imports."""
    if isinstance(node, ast.Import):
        return [(alias.name, ()) for alias in node.names]
    try:
        module_name = resolve_name("." * node.level + (node.module or ""), module.package)
    except ImportError:  # a relative import in a file that is run as a script
        return []
    return [(module_name, (alias.name,)) for alias in node.names]


def _find_module_spec(module_name: str) -> ModuleSpec | None:
    """Locate a module without importing its parent packages. Return None for a submodule of a library."""
    parent_name, _, _ = module_name.rpartition(".")
    if not parent_name:
        try:
            return find_spec(module_name)
        except ValueError:  # `__main__` has no spec
            return None
    parent = _find_module_spec(parent_name)
    locations = list(parent.submodule_search_locations or []) if parent else []
    if not parent or not locations or (parent.origin and _is_library(Path(parent.origin).resolve())):
        return None
    # By the last component: the spec of a nested namespace package would need its parent to be imported.
    spec = PathFinder.find_spec(module_name.rpartition(".")[2], locations)
    if spec:
        spec.name = module_name
        if spec.submodule_search_locations is not None:
            spec.submodule_search_locations = list(spec.submodule_search_locations)
    return spec


def _list_methods(cls: type) -> list[FunctionType]:
    members = (getattr(member, "__func__", member) for name, member in vars(cls).items() if "annotat" not in name)
    return [member for member in members if inspect.isfunction(member)]


def _get_closure_values(cls: type) -> dict[str, object]:
    return {
        name: value for method in _list_methods(cls) for name, value in inspect.getclosurevars(method).nonlocals.items()
    }


def _is_installed(path: Path) -> bool:
    return any(map(path.is_relative_to, LIBRARY_DIRECTORIES))


def _is_library(path: Path) -> bool:
    return path not in list_package_files() and _is_installed(path)
