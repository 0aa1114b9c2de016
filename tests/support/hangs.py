"""For `--worker-import`: makes a live worker hang or crawl while a file with its pid exists."""

import ctypes
import os
import threading
import time
from pathlib import Path

FOLDER = Path(os.environ["HANGS"])


def hold_the_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def watch():
    while True:
        time.sleep(0.002)
        if (FOLDER / f"hang-{os.getpid()}").exists():
            hold_the_gil(1000)
        if (FOLDER / f"crawl-{os.getpid()}").exists():
            hold_the_gil(0.05)


threading.Thread(target=watch, daemon=True).start()
