"""A `python` that forks from a process with torch and transformers already imported.

Those imports are most of a tiny run's time. Tiankong itself is imported anew in each process. The client forwards
signals and exits with the forked process's status. When that process starts `sys.executable`, as torchrun does for each
rank, it forks too, so its ranks are its real children.

Use the real interpreter to test what a fork inherits or skips: the import order, the hash seed, the variables that
libraries read on import (HF_*, OMP_NUM_THREADS) and the interpreter's finalization after `atexit`.

    fork_server.py serve SOCKET
    fork_server.py connect SOCKET [PYTHON ARGUMENTS]
"""

import atexit
import gc
import json
import logging
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

MAX_REQUEST_BYTES = 1 << 18
PRELOADED_MODULES = (
    "torch._dynamo",  # the optimizer imports it
    "torch.distributed.nn",
    "torch.distributed.run",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.bert.modeling_bert",
    "transformers.models.bert.tokenization_bert",
    "scipy.stats",
    "sklearn.linear_model",
)
STOP_SIGNALS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}  # with Python's handlers
LIBRARY_PATH = [path for path in sys.path if path.startswith((sys.prefix, sys.base_prefix))]
DEFAULT_PATH = sys.path.copy()


def is_forkable(arguments):
    return any(argument == "-m" or argument.endswith(".py") for argument in arguments[:1])


def serve_requests(address):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        print("listening", flush=True)
        gc.disable()
        for name in PRELOADED_MODULES:
            import_module(name)
        gc.freeze()  # a collection would copy every page of the heap into the forked process
        patch_popen()
        while True:
            connection, _ = listener.accept()
            message, descriptors, *_ = socket.recv_fds(connection, MAX_REQUEST_BYTES, 3)
            arguments, directory, environment = json.loads(message)
            streams = dict(zip(("stdin", "stdout", "stderr"), descriptors, strict=True))
            process = subprocess.Popen([sys.executable, *arguments], cwd=directory, env=environment, **streams)
            for descriptor in descriptors:
                os.close(descriptor)
            for target in (forward_signals, send_exit_status):
                threading.Thread(target=target, args=(connection, process), daemon=True).start()


def forward_signals(connection, process):
    with suppress(ConnectionError):
        while message := connection.recv(1):
            process.send_signal(message[0])
    process.kill()  # the client has exited, possibly by SIGKILL


def send_exit_status(connection, process):
    with suppress(ConnectionError):
        connection.send(str(process.wait()).encode())


def patch_popen():
    """Make `Popen` run a Python script or module between its fork and its exec, which is then never reached."""
    initialize = subprocess.Popen.__init__

    def initialize_with_fork(self, args, *positional, **options):
        if isinstance(args, list | tuple) and args[0] == sys.executable:
            arguments = list(map(str, args[2:] if args[1] == "-u" else args[1:]))
            if is_forkable(arguments):
                flush_streams()
                run = partial(run_forked_python, arguments, dict(options.get("env") or os.environ))
                options |= {"preexec_fn": run, "restore_signals": False}
        initialize(self, args, *positional, **options)

    subprocess.Popen.__init__ = initialize_with_fork


def run_forked_python(arguments, environment):
    status = 1
    try:
        _inherited_modules = sys.modules.copy()  # their finalizers would close descriptors that are reused here
        reset_process_state(environment)
        status = run_main_module(arguments)
        atexit._run_exitfuncs()
    except BaseException:
        traceback.print_exc()
    finally:
        flush_streams()
        os._exit(status)


def reset_process_state(environment):
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)  # noqa: PTH208 (also lets `Popen` return)
    os.environ.clear()
    os.environ.update(environment)
    for number, handler in STOP_SIGNALS.items():
        signal.signal(number, handler)
    atexit._clear()
    gc.enable()
    sys.modules["torch"].default_generator.seed()
    sys.modules["numpy"].random.seed()
    logging.root.manager.loggerDict.pop("tiankong", None)
    for name, module in list(sys.modules.items()):
        file_name = getattr(module, "__dict__", {}).get("__file__") or ""
        if file_name.startswith("/") and not file_name.startswith(tuple(LIBRARY_PATH)):
            del sys.modules[name]


def run_main_module(arguments):
    """Run `python *arguments`, and return its exit status."""
    is_module = arguments[0] == "-m"
    sys.argv, sys.orig_argv = arguments[is_module:], [sys.executable, *arguments]
    first_path = Path.cwd() if is_module else Path(arguments[0]).resolve().parent
    sys.path[:] = [str(first_path), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), *DEFAULT_PATH]
    sys.path_importer_cache.clear()
    try:
        (partial(runpy.run_module, alter_sys=True) if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
    except SystemExit as error:
        if isinstance(error.code, int | None):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def flush_streams():
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()


def send_request(address, arguments):
    if not is_forkable(arguments):
        os.execv(sys.executable, [sys.executable, *arguments])
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(address)
        socket.send_fds(connection, [json.dumps([arguments, str(Path.cwd()), dict(os.environ)]).encode()], [0, 1, 2])
        for number in STOP_SIGNALS:
            signal.signal(number, lambda number, _: connection.send(bytes([number])))
        status = int(connection.recv(16) or 1)
    sys.exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve_requests(sys.argv[2])
    else:
        send_request(sys.argv[2], sys.argv[3:])
