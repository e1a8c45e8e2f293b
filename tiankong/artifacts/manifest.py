"""The hashes of the package's definitions as released. A definition that differs from them has been edited."""

import json
import os
from pathlib import Path

from tiankong.artifacts.classes import PACKAGE_DIRECTORY, list_package_files
from tiankong.artifacts.definitions import hash_statements, index_definitions, parse_source

type Manifest = dict[str, dict[str, str]]  # file name, definition name, hash

MANIFEST_FILE = PACKAGE_DIRECTORY / "source_manifest.json"
MANIFEST_VARIABLE = "TIANKONG_SOURCE_MANIFEST"  # the tests set it, so that their subprocesses share one manifest


def build_manifest() -> Manifest:
    manifest = {}
    for path, file_name in list_package_files().items():
        definitions = index_definitions(parse_source(path.read_bytes()))
        manifest[file_name] = {name: hash_statements(definitions[name]) for name in sorted(definitions)}
    return manifest


def read_manifest() -> Manifest:
    return json.loads(Path(os.environ.get(MANIFEST_VARIABLE, MANIFEST_FILE)).read_bytes())
