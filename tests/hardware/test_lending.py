"""A pause harms no job, whatever it is doing, and those who lend their GPU are out of the way in time."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import rig
from case import GPU, Case, needs, report, rounds
from rig import CUDA_JOB, JOBS, PYTHON

CALLS = [PYTHON, "-S", str(JOBS / "calls.py")]
REPEATABLE = [PYTHON, str(JOBS / "repeatable.py")]
# The kind of work, whether it goes on or idles, and PyTorch's allocator.
WORK = [
    ("torch", "busy", ""),
    ("torch", "busy", "expandable_segments:True"),
    ("torch", "busy", "backend:cudaMallocAsync"),
    ("loader", "busy", ""),
    ("graph", "busy", ""),
    ("torch", "idle", ""),
    *((kind, length, "") for kind in ("jax", "cupy") for length in ("busy", "idle")),
]
LONG_PAUSE = 12


def side_by_side(work, cases):
    with ThreadPoolExecutor(len(cases)) as pool:
        return list(pool.map(work, range(len(cases)), cases))


class Lending(Case):
    def state(self, job, among):
        return next((row for row in self.status()[among] if row["pid"] == job.pid), None)

    def pause_for(self, job, seconds):
        self.output("gpurun", "--pause", str(job.pid))
        time.sleep(seconds)
        self.output("gpurun", "--resume", str(job.pid))
        rig.until("it is back", lambda: not self.state(job, "paused"), 0.1)

    def test_the_doctor_pauses_a_process(self):
        self.assertRegex(self.output("gpurun", "doctor"), r"ok +pause")

    def test_no_kind_of_call_fails_or_kills_its_process(self):
        def call_through_pauses(_, name):
            job = self.start("gpurun", "-m", "2G", "--limit=hard", *CALLS, name)
            job.expect("ready")
            for _ in range(rounds(12)):
                self.pause_for(job, 0.2)
            with self.subTest(name):
                self.assert_finishes(job)

        self.assertEqual(len(side_by_side(call_through_pauses, self.output(*CALLS).split())), 14)

    @needs("torch", "jax", "cupy")
    def test_frameworks_reach_the_same_results_bit_for_bit(self):
        def compare(seed, work):
            (kind, length, allocator), chance = work, random.Random(seed)
            variables = {"PYTORCH_CUDA_ALLOC_CONF": allocator, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
            job = self.start("gpurun", "--yield", "-m", "5G", *REPEATABLE, kind, length, **variables)
            job.expect("ready")
            for pause in range(rounds(20)):
                time.sleep(chance.random())
                self.pause_for(job, LONG_PAUSE if pause % 10 == 1 else chance.random())
            job.proceed()
            result = job.expect("result")
            plain = self.start("gpurun", "-m", "5G", *REPEATABLE, kind, result.split()[0], **variables)
            with self.subTest(work):
                self.assertEqual(plain.expect("result"), result)
                self.assert_finishes(job)

        side_by_side(compare, WORK)

    def test_ten_jobs_survive_a_rival_that_takes_the_card_as_they_come_back(self):
        steps = ["take=1024", "work", "say=up", "wait", "work"]
        jobs = [self.start("gpurun", "-m", "4G", "--limit=hard", *CUDA_JOB, *steps) for _ in range(10)]
        pids = [str(job.pid) for job in jobs]
        for job in jobs:
            job.expect("up")
        self.output("gpurun", "--pause", *pids)
        rival = self.start(*CUDA_JOB, "context", "say=ready", "wait", "grab=1,400")
        rival.expect("ready")
        # The rival must come between a job's claim and its restore, which needs a thread of the job's.
        for job in jobs:
            job.proceed()
            job.process.send_signal(signal.SIGSTOP)
        self.output("gpurun", "--resume", *pids)
        rig.until("they have their claims", lambda: not self.status()["paused"], 0.1)
        rival.proceed()
        rival.expect("full")
        for job in jobs:
            job.process.send_signal(signal.SIGCONT)
        time.sleep(5)
        self.assertEqual(self.output("gpurun", "status").count("being resumed"), len(jobs))
        rival.kill()
        for job in jobs:
            self.assert_finishes(job)

    def test_a_job_starts_within_four_seconds_where_one_of_10_gib_yields(self):
        lender = self.start("gpurun", "--yield", *CUDA_JOB, "take=10240", "work", "say=up", "wait", "work")
        lender.expect("up")
        start = time.monotonic()
        borrower = self.start("gpurun", "-q", *CUDA_JOB, "say=at", f"take={GPU.capacity - 2048}")
        seconds = float(borrower.expect("at")) - start
        self.assert_finishes(borrower)
        report(f"it started after {seconds:.2f} s")
        self.assert_finishes(lender)
        self.assertLess(seconds, 4)

    @needs("jupyter_client", "ipykernel", "cupy")
    def test_a_parked_kernel_works_on_the_cpu_and_gets_its_memory_back(self):
        notebook = self.start("gpurun", "--park=1s", "-m", "12G", PYTHON, str(JOBS / "notebook.py"))

        def cell(code):
            notebook.input.write(f"{code}\n".encode())
            seconds, *outcome = notebook.expect("cell").split()
            return float(seconds), outcome

        answer = "sum(int(it[-1]) for it in kept)"
        self.assertEqual(cell("import cupy; kept = [cupy.full(1 << 28, n, 'i4') for n in range(10)]")[1], ["ok"])
        self.assertEqual(cell(answer)[1], ["ok", "45"])
        borrower = self.start("gpurun", *CUDA_JOB, f"take={GPU.capacity - 2048}", "work", "say=borrowed", "wait")
        borrower.expect("borrowed")
        self.assertEqual(cell("6 * 7")[1], ["ok", "42"])
        self.assert_finishes(borrower)
        self.assertEqual(self.state(notebook, "paused")["why"], "park")
        seconds, outcome = cell(answer)
        report(f"the cell took {seconds:.2f} s")
        self.assertEqual(outcome, ["ok", "45"])
        self.assert_finishes(notebook)
        self.assertLess(seconds, 2.5)

    def test_a_later_run_makes_way_for_one_that_outgrows_its_guess(self):
        guess, steps = ["gpurun", "-m", f"auto:{GPU.capacity * 2 // 5}M"], ["take=1024", "say=up", "wait"]
        jobs = []
        for name, last in [("earlier", f"take={GPU.capacity * 2 // 3}"), ("later", "work")]:
            jobs.append(self.start(*guess, "--name", name, *CUDA_JOB, *steps, last))
            jobs[-1].expect("up")
        for job in jobs:
            self.assert_finishes(job)
        self.assertIn("waits while other jobs make way", jobs[0].output)

    def test_runs_that_all_grow_at_once_are_paused_between_their_allocations(self):
        room = 3 * 3072 + GPU.capacity // 30
        self.start("gpurun", "-m", f"{GPU.capacity - room}M", *CUDA_JOB, "say=up", "wait").expect("up")
        steps = ["take=2048", "say=up", "wait", *["take=256"] * 14, "work"]
        guess = ["gpurun", "-m", "auto:3G", "--cpus", "0.1", "--ram", "1G"]
        jobs = [self.start(*guess, "--name", name, *CUDA_JOB, *steps) for name in "abc"]
        for job in jobs:
            job.expect("up")
        for job in jobs:
            job.proceed()
        for job in jobs:
            self.assert_finishes(job)
        self.assertIn("is paused", "".join(job.output for job in jobs))
