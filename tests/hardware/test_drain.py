"""While a GPU is drained, keepers have the devices closed between their readings, and still look after their jobs."""

import contextlib
import os
from pathlib import Path

import rig
from case import Case
from rig import CUDA_JOB


def has_a_device_open(pid):
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link).startswith("/dev/nvidia"):
                return True
    return False


class Drain(Case):
    def test_keepers_close_the_devices_and_open_them_again(self):
        settings = self.rig.path / "gpurun.toml"
        settings.touch()
        self.rig.env["GPURUN_CONFIG"] = str(settings)
        steps = ["take=512", "say=up", "wait", "take=1536", "work", "say=grown", "wait", "work"]
        sizes = {"plain": "3G", "guessed": "auto:1500M"}
        jobs = [self.start("gpurun", "--name", name, "-m", size, *CUDA_JOB, *steps) for name, size in sizes.items()]
        for job in jobs:
            job.expect("up")
        notebook = self.start(*CUDA_JOB, "context", "say=up", "wait")
        notebook.expect("up")
        self.output("gpurun", "pick", "-m", "1G", "--pid", str(notebook.pid))
        settings.write_text('drain = "all"')
        keepers = self.rig.keepers()
        self.assertEqual(len(keepers), 3)

        def claims(kind):
            return [claim for claim in self.status()["claims"] if claim["kind"] == kind]

        def until_closed():
            rig.until("no keeper has a device open", lambda: not any(map(has_a_device_open, keepers)), 0.1)

        until_closed()
        for job in jobs:
            job.proceed()
            job.expect("grown")
        rig.until("both peaks are seen", lambda: all((it["peak_mib"] or 0) > 2048 for it in claims("job")), 0.5)
        self.assertTrue(all(claim["memory_mib"] > 2048 for claim in claims("job")))
        rig.until("the pick is seen to be idle", lambda: (claims("pick")[0]["idle_s"] or 0) > 12, 0.5)
        until_closed()
        for job in jobs:
            self.assert_finishes(job)
