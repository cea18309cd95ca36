"""Long queues and histories, on the simulated driver with eight GPUs and the real driver's delays."""

from __future__ import annotations

import json
import time

from measure import Crowd, cpu_percent, duration, memory_mib, show, spread
from rig import Rig

# By how many MiB each request differs from the one before.
KINDS = [("alike", 0), ("all different", 1)]


def _machine(rig: Rig) -> None:
    """With too little free for a waiter that asks for 13 GiB."""
    rig.run("gpusim", "init", *["24G"] * 8)
    for gpu in range(8):
        rig.run("gpusim", "set", str(gpu), "ghost=20G")


def _requests(count: int, step: int) -> list[list[str]]:
    """Each takes more than half a card."""
    return [["-m", f"{13000 + step * n}M"] for n in range(count)]


def _drain(rig: Rig, waiters: Crowd) -> str:
    start = time.monotonic()
    starts = waiters.drain(lambda: rig.run("sh", "-c", "for gpu in $(seq 0 7); do gpusim set $gpu ghost=0; done"))
    return f"{len(starts) / (starts[-1] - start):.0f} jobs/s"


def drain(rig: Rig) -> None:
    for kind, step in KINDS:
        _machine(rig)
        show(f"1,000 waiters of 4 users, {kind}, drained", _drain(rig, Crowd(rig, _requests(1000, step), users=4)))


def memory(rig: Rig) -> None:
    for kind, step in KINDS:
        for count in (500, 5000):
            _machine(rig)
            waiters = Crowd(rig, _requests(count, step), users=4)
            time.sleep(3)
            pids = rig.processes()
            cost = f"{memory_mib(pids, 'Private') / count:.2f} MiB private each, {cpu_percent(pids, 8):.1f}% of a core"
            show(f"{count} waiters of 4 users, {kind}", cost)
            waiters.kill()


def many_users(rig: Rig) -> None:
    for where, prefix in [("", []), (", own mount namespaces", ["unshare", "--mount"])]:
        _machine(rig)
        waiters = Crowd(rig, _requests(1000, 1), users=50, prefix=prefix)
        time.sleep(3)
        pids = rig.processes()
        cost = f"{cpu_percent(pids, 32):.1f}% of a core, {list(pids.values()).count('gpurun-nvml')} readers"
        show(f"50 users with 20 waiters each{where}", f"{cost}, then {_drain(rig, waiters)}")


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
    for kind, step in KINDS:
        for count in (100, 1000):
            _machine(rig)
            rig.run("gpusim", "set", "0", "ghost=0")
            waiters = Crowd(rig, _requests(count + 1, step), running=1)
            launch = ["gpurun", "-m", "1G", "--only", "7", "true"]
            show(f"launch beside {count} waiters, {kind}", spread([duration(rig, launch) for _ in range(20)]))
            show(f"hand-over among {count} waiters, {kind}", spread([waiters.hand_over() for _ in range(30)]))
            waiters.kill()


def detach(rig: Rig) -> None:
    def loop(*options: str) -> float:
        return sum(duration(rig, ["gpurun", *options, "true"]) for _ in range(200))

    _machine(rig)
    plain = loop("-m", "1G")
    show("200 plain launches", f"{plain:.2f} s")
    for what, size in [("start at once", "1G"), ("wait", "13G")]:
        seconds = loop("-d", "-m", size, "--name", what)
        show(f"200 detached jobs that {what}", f"{seconds:.2f} s, {seconds / plain:.2f} times as long")
    time.sleep(3)
    show("a detached waiter with its parent", f"{memory_mib(rig.processes(), 'Private') / 200:.2f} MiB private")
    show("cancelling those 200", f"{duration(rig, ['gpurun', '--cancel', 'wait']):.2f} s")
    duration(rig, ["gpurun", "--follow", "start at once"])


def history(rig: Rig) -> None:
    def launches() -> str:
        return spread([duration(rig, ["gpurun", "-m", "1G", "--name", "job", "true"]) for _ in range(100)])

    _machine(rig)
    show("launch, empty history", launches())
    duration(rig, ["gpurun", "--follow", "job"])
    [file] = (rig.path / "state/gpurun/history").iterdir()
    record = {**json.loads(file.read_text().split("\n")[1]), "command": ["python", "train.py", "--lr", "1e-3"]}
    file.write_text("".join(f"\n{json.dumps({**record, 'id': f'{n:016x}'})}\n" for n in range(100_000)))
    show("launch, 100,000 records", launches())
    listing = ["gpurun", "status", "--history"]
    show("status --history into a pipe, 100,000 records", spread([duration(rig, listing) for _ in range(20)]))
