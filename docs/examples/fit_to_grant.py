"""Scales a data set to 90% of the grant: gpurun -m 2G --up-to 40G python fit_to_grant.py"""

import os

import torch

FEATURES = 1024
# The CUDA context counts towards the grant.
CONTEXT_MIB = 1024

budget_mib = 0.9 * (int(os.environ["GPURUN_MEMORY_MIB"]) - CONTEXT_MIB)
rows = int(budget_mib * 2**20) // (FEATURES * 4)
data = torch.randn(rows, FEATURES, device="cuda")
print(f"{rows} rows, {data.nbytes >> 20} MiB")
