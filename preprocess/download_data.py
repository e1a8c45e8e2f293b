"""Download ChID and the Xinhua dictionary, as `tiankong download` does. See tiankong/tasks/cloze/data/download.py."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # the checkout's code, installed or not
    from tiankong.cli.main import main

    main(["download", *sys.argv[1:]])
