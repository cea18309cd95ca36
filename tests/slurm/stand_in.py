#!/usr/bin/env python3
"""What jobs run as `python`: says which cards CUDA shows it, then stays while the test keeps the gate shut."""

import fcntl
import os
import signal
import subprocess
import sys


def say(text: str) -> None:
    os.write(1, f"{text}\n".encode())


def leave(number: int, _frame: object) -> None:
    say(f"caught {signal.Signals(number).name}")
    sys.exit(0)


signal.signal(signal.SIGTERM, leave)
signal.signal(signal.SIGUSR1, leave)
devices = subprocess.check_output(["gpusim", "job", "devices"], text=True).strip()
say(f"{' '.join(sys.argv[1:])} on {os.environ['SLURMD_NODENAME']} {devices}")
with open(os.environ["TEST_GATE"]) as gate:
    fcntl.flock(gate, fcntl.LOCK_SH)
