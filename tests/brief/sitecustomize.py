"""Python runs this at the start of each process of the tests, where `make` has put it on PYTHONPATH.

They start dozens that import torch and then do little. Collecting garbage would take a third of their time.
"""

import atexit
import gc
import os
import sys

gc.set_threshold(200_000)


@atexit.register  # Before any other, so that it runs last.
def leave_without_collecting():
    if "torch" in sys.modules:
        gc.freeze()
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Triton would list its objects as leaks.
