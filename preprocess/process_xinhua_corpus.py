"""Write the idiom tokenizer and vocabulary, as `tiankong prepare` does. See tiankong/tasks/cloze/data/prepare.py."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # the checkout's code, installed or not
    from tiankong.cli.main import main

    main(["prepare", *sys.argv[1:]])
