"""Relaunch the current command under torchrun, with one worker per GPU."""

import logging
import os
import socket
import sys

import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from tiankong.errors import TiankongError
from tiankong.runtime.device import reject_unusable_gpus
from tiankong.runtime.distributed import LAUNCHER_VARIABLE

CLUSTER_VARIABLES = ("NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")
SHUTDOWN_TIMEOUT_SECONDS = 300  # from SIGTERM to SIGKILL; torchrun's 30 may not cover a step and a checkpoint


def is_primary_process() -> bool:
    """Return whether this process reports what precedes the launch: the launcher, or rank 0 of a user's torchrun."""
    return LAUNCHER_VARIABLE not in os.environ and os.environ.get("RANK", "0") == "0"


def launch_workers(nproc: str) -> bool:
    """Run `nproc` workers on this node and wait for them. Return False if this process is itself a worker."""
    if "LOCAL_RANK" in os.environ:
        return False
    reject_unusable_gpus()
    gpu_count = torch.cuda.device_count()
    worker_count = max(gpu_count, 1) if nproc == "auto" else int(nproc) if nproc.isdecimal() else 0
    if worker_count < 1 or 0 < gpu_count < worker_count:
        limit = f"from 1 to the {gpu_count} visible GPUs" if gpu_count else "of at least 1"
        raise TiankongError(f"NPROC (--nproc) must be auto or a number {limit}, got {nproc!r}")
    # torchrun takes each of its options from a variable that starts with PET_.
    for name in CLUSTER_VARIABLES:
        if os.environ.get(name):
            os.environ.setdefault(f"PET_{name}", os.environ[name])
    if os.environ.get("PET_NNODES", "1") == "1":
        if worker_count == 1:
            return False
        os.environ.setdefault("PET_MASTER_PORT", str(_get_free_port()))
    elif "PET_RDZV_ENDPOINT" not in os.environ and not {"PET_NODE_RANK", "PET_MASTER_ADDR"} <= os.environ.keys():
        raise TiankongError("with NNODES above 1, also set NODE_RANK and MASTER_ADDR")
    os.environ.setdefault("OMP_NUM_THREADS", str(1 if gpu_count else max(1, torch.get_num_threads() // worker_count)))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(SHUTDOWN_TIMEOUT_SECONDS))
    os.environ[LAUNCHER_VARIABLE] = str(os.getpid())

    # A worker reports its own error; torchrun would append the launcher's traceback.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.agent.server.api").setLevel(logging.ERROR)
    try:
        torchrun.main([f"--nproc-per-node={worker_count}", "--no-python", "--", sys.executable, *sys.orig_argv[1:]])
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            raise TiankongError(
                f"rank {rank} was killed by {failure.signal_name()}; the same command resumes"
            ) from None
        sys.exit(failure.exitcode)
    except SignalException as error:
        sys.exit(128 + error.sigval)
    return True


def _get_free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
