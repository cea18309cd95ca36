"""A notebook's kernel. It takes GIB of memory without a claim, then runs the recipe's cell at each line of input."""

import runpy
import sys
from pathlib import Path

import torch

CELL = Path(__file__).resolve().parents[3] / "docs/examples/notebook.py"


def take(gib):
    return torch.ones(gib << 30, dtype=torch.uint8, device="cuda")


before = take(int(sys.argv[1]))
print("up")
for _ in sys.stdin:
    runpy.run_path(str(CELL))
    print("allocated", take(9).numel() >> 30)
