"""`small_lstm.py SCRIPT ARGS...` runs a script with a small `lstm_vgg`, for tests that train it for many steps."""

import runpy
import sys

from zsvqa_hf.models import lstm

if __name__ == "__main__":
    assert lstm.HIDDEN_SIZE > 32 and lstm.JOINT_SIZE > 64
    lstm.HIDDEN_SIZE, lstm.JOINT_SIZE = 32, 64
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
