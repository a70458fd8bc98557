"""`zsvqa train` as a script, for `python train.py` and `accelerate launch train.py`."""

import sys

from zsvqa_hf.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
