"""The notebook recipe, with PyTorch."""

import rig
from case import GPU, Case, needs

KERNEL = [rig.PYTHON, str(rig.JOBS / "kernel.py")]


class Pick(Case):
    @needs("torch")
    def test_a_cell_that_runs_again_has_one_claim_on_top_of_what_its_kernel_had(self):
        kernel = self.start(*KERNEL, "4")
        kernel.expect("up")
        had = GPU.used()
        for _ in range(2):
            kernel.proceed()
            self.assertEqual(kernel.expect("allocated"), "9")
            [claim] = self.status()["claims"]
            self.assertAlmostEqual(claim["memory_mib"], had + 10240, delta=64)
        self.assert_finishes(kernel)

    @needs("torch")
    def test_a_kernel_that_is_on_the_gpu_already_gets_its_memory_from_a_reservation(self):
        kernel = self.start(*KERNEL, "1")
        kernel.expect("up")
        self.start("gpurun", "hold", "-m", f"{GPU.free() - 1200}M").expect("holding")
        self.until_held()
        kernel.proceed()
        self.assertEqual(kernel.expect("allocated"), "9")
        self.assert_finishes(kernel)
