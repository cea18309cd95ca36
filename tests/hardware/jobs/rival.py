"""Polls NVML every 100 ms, as a neighbour's script does, and grabs the card once it is mostly free."""

import os
import sys
import time

sys.path.insert(0, os.path.dirname(os.path.dirname(__file__)))
import rig

gpu = rig.Gpu()
print("ready", flush=True)
sys.stdin.readline()
while gpu.free() < gpu.capacity // 2:
    time.sleep(0.1)
os.execv(rig.PYTHON, [*rig.CUDA_JOB, "leave=2048", "wait"])
