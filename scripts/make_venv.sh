# Sourced in the checkout's root with REQUIREMENTS set. Sets up .venv and sets PYTHON to its interpreter.
unset PYTHONDONTWRITEBYTECODE  # the few modules in use are compiled on import, which halves the install
version=$(cat .python-version)
[ -x .venv/bin/pip ] || "${PYTHON:-$(command -v "python$version" || echo python3)}" -m venv .venv
PYTHON=$PWD/.venv/bin/python
export PYTHON
if ! "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 14))'; then
  echo "error: $PWD/.venv has $("$PYTHON" -V); install Python $version, delete that directory and run this again" >&2
  exit 1
fi
checksum=$(cat pyproject.toml requirements*.txt | cksum)
if [ "$(cat ".venv/$REQUIREMENTS.installed" 2>/dev/null)" != "$checksum" ]; then
  get_torch_version() {
    "$PYTHON" -c 'import importlib.metadata as metadata; print(metadata.version("torch"))' 2>/dev/null
  }
  if ! get_torch_version >/dev/null; then
    torch_arguments=$("$PYTHON" -m tiankong.runtime.torch_build)
    echo "installing $torch_arguments in .venv" >&2
    # shellcheck disable=SC2086
    if ! "$PYTHON" -m pip install --quiet --no-compile $torch_arguments; then
      echo "error: can't install torch; run this, or the same with a mirror's --index-url, then rerun $0:" \
        "'$PYTHON' -m pip install $torch_arguments" >&2
      exit 1
    fi
  fi
  echo "installing $REQUIREMENTS in .venv" >&2
  # Pinning the installed version stops pip from replacing a build that the user selected.
  "$PYTHON" -m pip install --quiet --no-compile -r "$REQUIREMENTS" "torch==$(get_torch_version)"
  echo "$checksum" >".venv/$REQUIREMENTS.installed"
fi
