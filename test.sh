#!/bin/sh
# Sets up .venv and runs the tests. Arguments go to pytest.
set -eu
cd -- "$(dirname -- "$0")"
REQUIREMENTS=requirements-dev.txt
. ./scripts/make_venv.sh
exec "$PYTHON" -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder "$@"
