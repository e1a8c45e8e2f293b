# Sourced with ROOT set. Sets PYTHON to the active Python if it has the libraries, or else to the checkout's .venv.
has_libraries() {
  "$1" -c 'import importlib.util as u, sys
sys.exit(sys.version_info < (3, 14) or not all(map(u.find_spec, sys.argv[1:])))' \
    torch transformers chardet scipy jieba jinja2 rapidfuzz sklearn 2>/dev/null
}
for candidate in "${PYTHON:-python}" "${PYTHON:-python3}" "${PYTHON:-$ROOT/.venv/bin/python}" ""; do
  if [ -z "$candidate" ]; then
    echo "error: no Python 3.14 or later with Tiankong's libraries; run 'sh $ROOT/quickstart.sh' or 'pip install -e $ROOT'" >&2
    exit 1
  fi
  if has_libraries "$candidate"; then break; fi
done
PYTHON=$candidate

# These use the checkout's package, whether or not it is installed.
run_python() {
  PYTHONPATH="$ROOT${PYTHONPATH:+:$PYTHONPATH}" "$PYTHON" "$@"
}
tiankong() {
  run_python -m tiankong "$@"
}
