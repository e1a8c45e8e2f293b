"""Select the torch build for the NVIDIA driver and GPUs.

Setup runs this module before any dependency is installed, so it imports only the standard library.
"""

import math
import os
import shlex
import shutil
import subprocess
import sys
from typing import NamedTuple


class TorchBuild(NamedTuple):
    pip_arguments: str
    min_driver: int
    min_capability: float
    max_capability: float


INDEX_URL = "https://download.pytorch.org/whl"
DEFAULT_BUILD = TorchBuild("torch==2.16.0", 580, 7.5, math.inf)
BUILDS = (  # in order of preference
    DEFAULT_BUILD,
    TorchBuild(f"torch==2.14.0 --index-url {INDEX_URL}/cu126", 525, 5.0, 9.0),
    TorchBuild(f"torch==2.11.0 --index-url {INDEX_URL}/cu128", 570, 7.5, 12.0),
)


def query_gpus(field: str) -> list[str]:
    """Return nvidia-smi's value of `field` for each GPU; empty if there is none or CUDA_VISIBLE_DEVICES hides all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.stdout.strip().splitlines() if result.returncode == 0 else []


def select_build() -> TorchBuild | None:
    """Return the first build that supports the driver and every GPU, or None if no build does."""
    # nvidia-smi prints text such as "[N/A]" for a value that it can't read.
    drivers = [int(version.partition(".")[0]) for version in query_gpus("driver_version") if version[:1].isdecimal()]
    capabilities = [float(value) for value in query_gpus("compute_cap") if value[:1].isdecimal()]
    for build in BUILDS:
        if all(driver >= build.min_driver for driver in drivers) and all(
            build.min_capability <= capability <= build.max_capability for capability in capabilities
        ):
            return build
    return None


def format_install_advice() -> str:
    """Return the command that installs the selected build for this interpreter, or say why there is none."""
    if build := select_build():
        remedy = f"Run `{shlex.quote(sys.executable)} -m pip install --force-reinstall {build.pip_arguments}`"
    else:
        remedy = (
            f"No torch build supports these GPUs with driver {query_gpus('driver_version')[0]}: use driver "
            f"{DEFAULT_BUILD.min_driver} or later and GPUs of compute capability {DEFAULT_BUILD.min_capability} or more"
        )
    return f"{remedy}, or set CUDA_VISIBLE_DEVICES= to use the CPU"


def main() -> None:
    """Print pip's arguments for the selected build."""
    build = select_build()
    if build is None:
        print(f"warning: {format_install_advice()}", file=sys.stderr)
    print((build or DEFAULT_BUILD).pip_arguments)


if __name__ == "__main__":
    main()
