"""`--mps`: what twelve small runs on one card gain by it, and whether a daemon started by hand does better."""

from __future__ import annotations

import importlib.util
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from measure import in_mirrored_turns, show
from rig import JOBS, PYTHON, Gpu, Rig, until

RUN = [PYTHON, str(JOBS / "packed_run.py")]
RUNS = 12
CONTROL = "nvidia-cuda-mps-control"
# It is given each run's variables, and returns what they all said once they have ended.
Runner = Callable[[list[dict[str, str]]], str]


def _steps(rig: Rig, label: str, runner: Runner, runs: int = RUNS) -> float:
    """Steps a second, in all."""
    meeting, start = Path(tempfile.mkdtemp(dir=rig.path)), time.monotonic()
    said = runner([{"MEETING": str(meeting), "NUMBER": str(number), "RUNS": str(runs)} for number in range(runs)])
    each = sorted(float(file.read_text()) for file in meeting.glob("*.steps"))
    if len(each) < runs:
        raise RuntimeError(f"{label}: only {len(each)} of {runs} runs have finished:\n{said[-3000:]}")
    show(label, f"{sum(each):.0f} steps/s, {each[0]:.0f} to {each[-1]:.0f} each, {time.monotonic() - start:.0f} s")
    return sum(each)


def _queued(rig: Rig, *options: str) -> Runner:
    def run(each: list[dict[str, str]]) -> str:
        debug = rig.path / "debug"
        launch = ["gpurun", "-d", "--name", "packed", "-m", "auto", *options, *RUN]
        jobs = [rig.run(*launch, GPURUN_DEBUG=str(debug), **variables).split()[-1] for variables in each]
        if rig.start("gpurun", "-q", "--follow", "-t", "40s", *jobs).finish() == 0:
            until("MPS has gone", lambda: not rig.daemons(), 0.05, 15)
            return ""
        said = rig.run("gpurun", "status")
        rig.run("gpurun", "--cancel", "--mine")
        said += "".join(f"{line[11:200]}\n" for line in debug.read_text().splitlines() if "::mps" in line)[-1200:]
        return said + (rig.path / f"state/gpurun/logs/packed-{jobs[0]}.log").read_text()[-1000:]

    return run


def _by_hand(rig: Rig) -> Runner:
    def run(each: list[dict[str, str]]) -> str:
        folder = Path(tempfile.mkdtemp(dir=rig.path))
        mps = {"CUDA_MPS_PIPE_DIRECTORY": str(folder), "CUDA_MPS_LOG_DIRECTORY": str(folder)}
        rig.run("sh", "-c", f"{CONTROL} -d </dev/null >{folder}/start.log 2>&1", **mps)
        until("the daemon listens", (folder / "control").exists, 0.01, 5)
        try:
            jobs = [rig.start(*RUN, **variables, **mps) for variables in each]
            for job in jobs:
                job.finish()
            if not rig.run("sh", "-c", f"echo get_server_list | {CONTROL}", **mps).strip():
                raise RuntimeError("the runs have not used the daemon that was started by hand")
            return "".join(log.read_text()[-800:] for log in folder.glob("*.log")) + jobs[0].output[-1000:]
        finally:
            rig.start("sh", "-c", f"echo quit | {CONTROL}", **mps).finish()
            until("MPS has gone", lambda: not rig.daemons(), 0.05, 15)

    return run


def mps(rig: Rig, _gpu: Gpu) -> None:
    if not shutil.which(CONTROL) or not ("GPUSIM" in os.environ or importlib.util.find_spec("torch")):
        show("packed runs", f"not measured: needs PyTorch and {CONTROL}")
        return
    rig.env["CUDA_MPS_PIPE_DIRECTORY"] = str(rig.path / "no-daemon")
    _steps(rig, "1 run, for -m auto to learn from", _queued(rig), runs=1)
    in_turns = _steps(rig, f"{RUNS} runs with -m auto", _queued(rig))
    shared, by_hand = in_mirrored_turns(
        lambda: _steps(rig, f"{RUNS} runs with -m auto --mps", _queued(rig, "--mps")),
        lambda: _steps(rig, f"{RUNS} runs without gpurun, under a daemon of their own", _by_hand(rig)),
    )
    show("with --mps they do", f"{shared / in_turns:.2f} times as much")
    show("against a daemon of their own, --mps does", f"{shared / by_hand - 1:+.1%}")
