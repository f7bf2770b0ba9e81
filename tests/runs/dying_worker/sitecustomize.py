"""On the path of a Dask worker, this kills it once, as a ring is about to store its fourth turn."""

import os
import signal
import sys
import threading
from pathlib import Path

KILLED = Path(os.environ["KILLED_MARK"])


def kill_in_mid_run(event, arguments):
    moved_to = str(arguments[1]) if event == "os.rename" else ""
    if "-dcl-" in moved_to and moved_to.endswith("turn-4.npz") and not KILLED.exists():
        KILLED.write_text(str(os.getppid()))
        os.kill(os.getppid(), signal.SIGKILL)
        threading.Event().wait()  # This process trains for the worker, and must end with it.


sys.addaudithook(kill_in_mid_run)
