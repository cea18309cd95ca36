# A notebook's first cell. It waits for a GPU, and claims it until the kernel ends.
# Running it again replaces that claim.
import os
import subprocess

pick = ["gpurun", "pick", "--min-free", "10G", "--pid", str(os.getpid())]
os.environ["CUDA_VISIBLE_DEVICES"] = subprocess.check_output(pick, text=True).strip()

import torch  # noqa: E402  CUDA must not start before the variable is set.

print(torch.cuda.get_device_name())
