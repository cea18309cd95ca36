"""Timing, resource use, and how figures are printed."""

from __future__ import annotations

import contextlib
import math
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from rig import Rig, until

FIRST_UID = 62000
# The most that one user's waiters keep, in any release, so that releases can be compared.
READERS = 12


def show(name: str, figure: str) -> None:
    print(f"  {name:<52} {figure}", flush=True)


def spread(seconds: Sequence[float]) -> str:
    ordered = sorted(1000 * sample for sample in seconds)
    tail = ordered[math.ceil(0.95 * len(ordered)) - 1]
    return f"median {statistics.median(ordered):8.2f} ms   95% {tail:8.2f} ms   n={len(ordered)}"


def duration(rig: Rig, command: Sequence[str]) -> float:
    start = time.monotonic()
    subprocess.run(command, env=rig.env, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return time.monotonic() - start


def cpu_percent(pids: Iterable[int], seconds: float) -> float:
    """Of one core, over all the threads of these processes."""
    files = [file for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat")]

    def read() -> dict[Path, tuple[int, float]]:
        readings = {}
        for file in files:
            with contextlib.suppress(OSError):
                readings[file] = int(file.read_text().split()[0]), time.monotonic()
        return readings

    before = read()
    time.sleep(seconds)
    return sum((used - before[file][0]) / 1e7 / (now - before[file][1]) for file, (used, now) in read().items())


def memory_mib(pids: Iterable[int], prefix: str) -> float:
    """`prefix` is `Rss` or `Private`."""
    lines: list[str] = []
    for pid in pids:
        # An earlier measurement's reader may have ended since.
        with contextlib.suppress(OSError):
            lines += Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(prefix)) / 1024


class Crowd:
    """Waiters that run `probe gate`, all on one pair of pipes. Each byte sent ends one of them.

    With several `users`, who take the requests in rotation, this needs root. `prefix` comes before each command.
    """

    def __init__(
        self, rig: Rig, requests: Sequence[Sequence[str]], running: int = 0, users: int = 1, prefix: Sequence[str] = ()
    ) -> None:
        (gate, self.gate), (stamps, stamp) = os.pipe(), os.pipe()
        self.stamps = os.fdopen(stamps)
        self.processes: list[subprocess.Popen[bytes]] = []
        queue = rig.path / "ledger/queue"

        def until_waiting() -> None:
            count = len(self.processes) - running
            until("all wait", lambda: queue.exists() and len(list(queue.glob("0*"))) == count, 0.05)

        for number, request in enumerate(requests, 1):
            uid = str(FIRST_UID + number % users)
            as_user = ["setpriv", "--reuid", uid, "--regid", uid, "--clear-groups"] if users > 1 else []
            command = [*prefix, *as_user, "gpurun", "-q", *request, "probe", "gate"]
            self.processes.append(subprocess.Popen(command, env=rig.env, stdin=gate, stdout=stamp))
            # Each has the driver open while it starts, which thousands at once would not have the memory for.
            if number % 250 == 0:
                until_waiting()
        os.close(gate)
        os.close(stamp)
        for _ in range(running):
            self.stamps.readline()
        until_waiting()
        until("they sleep", lambda: list(rig.processes().values()).count("gpurun-nvml") <= READERS * users, 0.2)

    def hand_over(self) -> float:
        """From one job's last instruction to the next one's first."""
        time.sleep(0.15)
        os.write(self.gate, b"\n")
        ended, started = (float(self.stamps.readline().split()[1]) for _ in range(2))
        return started - ended

    def drain(self, let_start: Callable[[], object] = lambda: None) -> list[float]:
        """Makes every job a no-op, and returns the times at which those that were waiting started."""
        os.close(self.gate)
        let_start()
        starts = sorted(float(line.split()[1]) for line in self.stamps if line.startswith("started"))
        self.stamps.close()
        if any([process.wait() for process in self.processes]):
            raise RuntimeError("a launch failed")
        return starts

    def kill(self) -> None:
        for process in reversed(self.processes):
            process.terminate()
        for process in self.processes:
            process.wait()
        os.close(self.gate)
        self.stamps.close()
