"""`status`, `doctor`, `--limit` and the recipes, against the real driver and real frameworks."""

import re

import rig
from case import FRAMEWORK, GPU, Case, needs, report
from rig import CUDA_JOB


class Everyday(Case):
    def smi(self, query):
        table = self.output("nvidia-smi", "-i", GPU.uuid, query, "--format=csv,noheader,nounits")
        return [[int(cell) for cell in line.split(",")] for line in table.splitlines()]

    def test_status_agrees_with_nvidia_smi(self):
        self.start("gpurun", "-m", "4G", *CUDA_JOB, "take=3001", "say=up", "wait").expect("up")
        self.start(*CUDA_JOB, "take=1", "say=up", "wait").expect("up")
        gpu = self.status()["gpus"][GPU.index]
        [theirs] = self.smi("--query-gpu=memory.total,memory.reserved,memory.free")
        for field, figure in zip(["total_mib", "reserved_mib", "free_mib"], theirs, strict=True):
            self.assertAlmostEqual(gpu[field], figure, delta=1, msg=field)
        processes = {process["pid"]: process["used_mib"] for process in gpu["processes"]}
        self.assertEqual(processes, dict(self.smi("--query-compute-apps=pid,used_memory")))
        parts = gpu["reserved_mib"] + sum(processes.values()) + gpu["unattributed_mib"] + gpu["free_mib"]
        self.assertEqual(parts, gpu["total_mib"])
        report(self.output("gpurun", "status").replace("\n", "\n    "))

    def test_doctor_finds_nvml_and_cuda_to_agree_once_there_is_a_context(self):
        findings = self.output("gpurun", "doctor")
        report(findings.replace("\n", "\n    "))
        cuda, nvml = re.search(r"CUDA (\d+) MiB.*NVML says (\d+) MiB", findings, re.DOTALL).groups()
        self.assertAlmostEqual(int(cuda), int(nvml), delta=2)

    @needs("jax", "torch", "cupy")
    def test_frameworks_share_a_card_under_limit_and_stay_within_their_promises(self):
        promise = GPU.capacity * 3 // 10
        names = ["jax", "torch", "cupy"]
        jobs = [self.start("gpurun", "--limit", "-m", f"{promise}M", *FRAMEWORK, name, "fill") for name in names]
        filled = [int(job.expect("filled ")) for job in jobs]
        used = dict(self.smi("--query-compute-apps=pid,used_memory"))
        for name, job, own in zip(names, jobs, filled, strict=True):
            report(f"{name} was refused at {own} MiB, with {used[job.pid]} of {promise} MiB in use")
            self.assertLessEqual(used[job.pid], promise)
            self.assertGreater(own, promise - 2048)

    @needs("torch")
    def test_the_python_recipes_run(self):
        examples = rig.JOBS.parents[2] / "docs/examples"
        fitted = self.output("gpurun", "-m", "2G", "--up-to", "8G", rig.PYTHON, str(examples / "fit_to_grant.py"))
        self.assertIn("rows", fitted)
        self.assertIn(GPU.name, self.output(rig.PYTHON, str(examples / "notebook.py")))
        (self.rig.path / "train.py").write_text(
            "import torch, torch.distributed as d\n"
            "d.init_process_group('nccl'); total = torch.ones(1).cuda(); d.all_reduce(total)\n"
            "print('ranks', int(total)); d.destroy_process_group()\n"
        )
        self.assertIn("ranks 1", self.output("sh", str(examples / "torchrun.sh"), f"{self.rig.path}/train.py"))
