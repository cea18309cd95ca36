"""argv[1] is a framework. `size` prints the MiB that it thinks it has; `fill` allocates until it is refused."""

import sys

framework, action = sys.argv[1:]
BLOCK = 256 << 20

if framework == "jax":
    import jax

    size = jax.devices("gpu")[0].memory_stats()["bytes_limit"]

    def allocate():
        return jax.numpy.zeros(BLOCK, "uint8").block_until_ready()

elif framework == "cupy":
    import cupy

    size = cupy.cuda.Device().mem_info[0]

    def allocate():
        return cupy.empty(BLOCK, "uint8")

else:
    import torch

    size = torch.cuda.mem_get_info()[0]

    def allocate():
        return torch.zeros(BLOCK, dtype=torch.uint8, device="cuda")


print("size", size >> 20, flush=True)
blocks = []
try:
    while action == "fill":
        blocks.append(allocate())
except (MemoryError, RuntimeError, ValueError):
    print("filled", len(blocks) * BLOCK >> 20, flush=True)
    sys.stdin.readline()
