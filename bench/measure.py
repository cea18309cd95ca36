"""Timing, resource use, and how figures are printed."""

from __future__ import annotations

import contextlib
import math
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from rig import Rig, until

FIRST_UID = 62000
# The most that one user's waiters keep, in any release, so that releases can be compared.
READERS = 12


def scaled(count: int) -> int:
    """SCALE=0.01 makes a measurement a hundredth of its size, to try it out."""
    return max(2, round(count * float(os.environ.get("SCALE", 1))))


def show(name: str, figure: str) -> None:
    print(f"  {name:<52} {figure}", flush=True)


def spread(seconds: Sequence[float]) -> str:
    ordered = sorted(1000 * sample for sample in seconds)
    tail = ordered[math.ceil(0.95 * len(ordered)) - 1]
    return f"median {statistics.median(ordered):8.2f} ms   95% {tail:8.2f} ms   n={len(ordered)}"


def in_mirrored_turns(first: Callable[[], float], second: Callable[[], float]) -> tuple[float, float]:
    """The mean of two turns of each. A virtual machine changes its speed, so neither always goes first."""
    figures = [measure() for measure in (first, second, second, first)]
    return statistics.mean(figures[0::3]), statistics.mean(figures[1:3])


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


def queue_each(rig: Rig, name: str, lines: Sequence[str], *options: str) -> float:
    """Detaches a job for each line, and returns how many seconds that took."""
    file = rig.path / f"{name}.txt"
    file.write_text("".join(f"{line}\n" for line in lines))
    return duration(rig, ["gpurun", "-d", *options, "--each", str(file)])


class Gate:
    """A detached job that has a whole GPU until it is opened."""

    def __init__(self, rig: Rig) -> None:
        self.pipe = Path(tempfile.mkdtemp(dir=rig.path)) / "gate"
        os.mkfifo(self.pipe)
        rig.run("gpurun", "-d", "cat", str(self.pipe))

    def open(self) -> None:
        self.pipe.write_text("")


def starts_in(logs: Iterable[Path]) -> list[float]:
    """The times that `probe start` has written to these, in order."""
    return sorted(float(stamp) for log in logs for stamp in re.findall(r"(?m)^started (\S+)$", log.read_text()))


def detached_starts(rig: Rig, name: str, count: int) -> list[float]:
    """Waits for `count` detached jobs of `probe start`. No follower runs beside them, since it would cost time."""

    def logs() -> list[Path]:
        return list((rig.path / "state/gpurun/logs").glob(f"{name}-*.log"))

    until("all have started", lambda: len(starts_in(logs())) == count, 0.25)
    duration(rig, ["gpurun", "--follow", name])
    return starts_in(logs())


def mean_gap(starts: Sequence[float]) -> float:
    return (starts[-1] - starts[0]) / (len(starts) - 1)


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
        # Waiters in namespaces of their own share no scheduler.
        if not prefix:
            until("they sleep", lambda: rig.readers() <= READERS * users + running, 0.2)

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
