"""Record the package's current source as released. Run it before committing a change to the package."""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tiankong.artifacts.manifest import MANIFEST_FILE, build_manifest, read_manifest
from tiankong.io.files import write_json


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the manifest is stale")
    if not parser.parse_args().check:
        write_json(MANIFEST_FILE, build_manifest())
        return
    current, released = build_manifest(), read_manifest()
    if stale_files := [name for name in current | released if current.get(name) != released.get(name)]:
        sys.exit(f"error: {MANIFEST_FILE.name} is stale for {', '.join(stale_files)}; run scripts/update_manifest.py")


if __name__ == "__main__":
    main()
