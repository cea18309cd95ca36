"""`-m auto`: how well it guesses on the simulated driver, and what that gains on a real GPU."""

from __future__ import annotations

import contextlib
import importlib.util
import random
import statistics
import subprocess
import time
from collections.abc import Sequence

from measure import Crowd, Gate, cpu_percent, detached_starts, in_mirrored_turns, mean_gap, queue_each, scaled, show
from rig import CUDA_JOB, JOBS, PYTHON, Gpu, Rig

RUN = [PYTHON, str(JOBS / "sweep_run.py")]
SEEDS = [[str(seed)] for seed in range(12)]
# The neighbour's claim, and what it leaves of that for its context.
NEIGHBOUR_MIB, CONTEXT_MIB = 16384, 768
# For so many seconds the neighbour leaves its promise unused, while the sweep grows around it.
LATENESS = 10


def _sweep(rig: Rig, name: str, options: Sequence[str], runs: Sequence[Sequence[str]]) -> float:
    """Seconds from queueing the first run to the end of the last."""
    start = time.monotonic()
    jobs = [rig.run("gpurun", "-q", "-d", "--name", name, *options, *run).strip() for run in runs]
    # On a slow host, a sweep lasts longer than the rig waits for a silent job.
    subprocess.run(["gpurun", "-q", "--follow", *jobs], env=rig.env, check=False, timeout=900)
    return time.monotonic() - start


def _seeds(rig: Rig, name: str, *options: str) -> float:
    seconds = _sweep(rig, name, options, [[*RUN, *seed] for seed in SEEDS])
    if failed := [job for job in rig.history(name) if job["status"] != 0]:
        raise RuntimeError(f"{len(failed)} runs failed: {rig.run('tail', failed[0]['log'])}")
    return seconds


def _warm_up(rig: Rig, what: str) -> bool:
    """Fills the page cache, so that whichever sweep comes first does not pay for that."""
    if RUN[0] == PYTHON and importlib.util.find_spec("torch") is None:
        show(what, "not measured: needs PyTorch")
        return False
    rig.run(*RUN, "0")
    return True


def guesses(rig: Rig) -> None:
    """500 runs of 20 commands on 4 GPUs, queued in waves of 20. A peak is within 10% of its command's usual one."""
    chance = random.Random(1)
    rig.run("gpusim", "init", *["80G"] * 4)
    rig.run("gpusim", "set", "instant=1")
    usual = [chance.uniform(1024, 30720) for _ in range(20)]
    for _ in range(scaled(25)):
        jobs = []
        for command in chance.sample(range(20), 20):
            peak = str(round(usual[command] * chance.uniform(0.9, 1.1)))
            run = ["--name", f"c{command}", "sh", "-c", "exec gpusim job use=${PEAK}M sleep=500", str(command)]
            jobs.append(rig.run("gpurun", "-q", "-d", "-m", "auto", *run, PEAK=peak).strip())
        rig.start("gpurun", "-q", "--follow", *jobs).finish()
    runs = rig.history()
    unused = [1 - run["peak_mib"] / (run["raised_to_mib"] or run["memory_mib"]) for run in runs]
    show(f"{len(runs)} runs of 20 commands, unused part of a claim", f"mean {statistics.mean(unused):.1%}")
    show("the same without each command's first run", f"mean {statistics.mean(unused[20:]):.1%}")
    raised, refused = (sum(run[key] is not None for run in runs) for key in ("raised_to_mib", "wanted_mib"))
    show("runs whose claim was raised, and that were refused", f"{raised / len(runs):.1%}, {refused / len(runs):.1%}")


def auto_drain(rig: Rig) -> None:
    """Jobs that never use the GPU teach nothing, so under either request they run one at a time."""
    count = scaled(300)

    def in_foreground(size: str) -> tuple[float, list[float]]:
        waiters = Crowd(rig, [["-m", size]] * (count + 1), running=1)
        time.sleep(1)
        return cpu_percent(rig.processes(), scaled(4)), waiters.drain()

    def detached(size: str) -> tuple[float, list[float]]:
        gate = Gate(rig)
        queue_each(rig, size, ["exec probe start"] * count, "-m", size)
        time.sleep(1)
        cost = cpu_percent(rig.processes(), scaled(4))
        gate.open()
        return cost, detached_starts(rig, size, count)

    rig.run("gpusim", "init", "24G")
    for form, measure in [("in the foreground", in_foreground), ("detached", detached)]:
        gaps = {}
        for size in ("13G", "auto"):
            cost, starts = measure(size)
            gaps[size] = mean_gap(starts)
            figures = f"{cost:.1f}% of a core, then {1 / gaps[size]:.0f} jobs/s"
            show(f"{count} no-op jobs {form}, -m {size}", figures)
        show("with -m auto they take", f"{gaps['auto'] / gaps['13G']:.2f} times as long")


def sweep(rig: Rig, _gpu: Gpu) -> None:
    if not _warm_up(rig, "a sweep"):
        return
    first, plain = _seeds(rig, "auto", "-m", "auto"), _seeds(rig, "plain")
    show("12 runs without -m", f"{plain:.1f} s")
    show("12 runs with -m auto and an empty history", f"{first:.1f} s, {plain / first:.2f} times as fast")
    # No `-m` can do better than one with which all twelve run at once.
    size = f"{max(job['peak_mib'] for job in rig.history('auto')) * 11 // 10}M"
    again, by_hand = in_mirrored_turns(lambda: _seeds(rig, "auto", "-m", "auto"), lambda: _seeds(rig, size, "-m", size))
    show(f"12 runs with -m {size}", f"{by_hand:.1f} s")
    show("the same 12 again with -m auto", f"{again:.1f} s, {again / by_hand - 1:+.1%}")


def mixed_sweep(rig: Rig, _gpu: Gpu) -> None:
    """A first run needs an idle GPU, so the neighbour comes and goes. It takes three minutes."""
    if not _warm_up(rig, "a sweep of mixed needs"):
        return
    needs = [2048 + (30720 - 2048) * run // 23 for run in range(24)]
    random.Random(1).shuffle(needs)
    queue = ["gpurun", "-q", "-d", "--name", "mixed", "-m", "auto", *RUN]
    late = [*CUDA_JOB, "say=up", "wait", f"take={NEIGHBOUR_MIB - CONTEXT_MIB}"]
    start = time.monotonic()
    jobs = [rig.run(*queue, str(seed), str(need - CONTEXT_MIB)).strip() for seed, need in enumerate(needs)]
    follower = rig.start("gpurun", "-q", "--follow", *jobs)
    statuses = []
    while follower.process.poll() is None:
        neighbour = rig.start("gpurun", "-q", "--first", "-m", f"{NEIGHBOUR_MIB}M", *late)
        neighbour.expect("up")
        with contextlib.suppress(subprocess.TimeoutExpired):
            follower.process.wait(LATENESS)
        statuses.append(neighbour.finish())
        # Whoever waits for its memory starts meanwhile.
        time.sleep(0.5)
    runs = rig.history("mixed")
    succeeded, paused = sum(run["succeeded"] is True for run in runs), sum(bool(run["paused_s"]) for run in runs)
    show("24 runs that need 2 to 30 GiB", f"{succeeded} succeeded, {paused} paused, {time.monotonic() - start:.0f} s")
    show("a neighbour that allocates late", f"short in {sum(map(bool, statuses))} of {len(statuses)} runs")
