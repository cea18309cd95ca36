"""Long queues, on the simulated driver with eight GPUs and the real driver's delays."""

from __future__ import annotations

import time

from measure import Crowd, cpu_percent, duration, show, spread
from rig import Rig


def _machine(rig: Rig) -> None:
    """With too little free for a waiter that asks for 13 GiB."""
    rig.run("gpusim", "init", *["24G"] * 8)
    for gpu in range(8):
        rig.run("gpusim", "set", str(gpu), "ghost=20G")


def crowd(rig: Rig) -> None:
    _machine(rig)
    waiters = Crowd(rig, [["-m", "13G"]] * 500)
    show("500 waiters together", f"{cpu_percent(rig.processes(), 10):.2f}% of a core")
    start = time.monotonic()
    for gpu in range(8):
        rig.run("gpusim", "set", str(gpu), "ghost=0")
    waiters.drain()
    show("500 waiters drained as no-op jobs", f"{time.monotonic() - start:.1f} s")


def slow_driver(rig: Rig) -> None:
    for delay in (0, 2000):
        _machine(rig)
        rig.run("gpusim", "set", f"slow_us={delay}")
        waiters = Crowd(rig, [["-m", "13G"]])
        time.sleep(1)
        before = int(rig.run("gpusim", "get", "readings"))
        time.sleep(4)
        polls = (int(rig.run("gpusim", "get", "readings")) - before) / 8 / 4
        show(f"polls where a reading takes {delay / 1000:.0f} ms more", f"{polls:.0f} a second")
        waiters.kill()


def scaling(rig: Rig) -> None:
    for kind, step in [("alike", 0), ("all different", 1)]:
        for count in (100, 1000):
            _machine(rig)
            rig.run("gpusim", "set", "0", "ghost=0")
            waiters = Crowd(rig, [["-m", f"{13000 + step * n}M"] for n in range(count + 1)], running=1)
            launch = ["gpurun", "-m", "1G", "--only", "7", "true"]
            show(f"launch beside {count} waiters, {kind}", spread([duration(rig, launch) for _ in range(20)]))
            show(f"hand-over among {count} waiters, {kind}", spread([waiters.hand_over() for _ in range(30)]))
            waiters.kill()
