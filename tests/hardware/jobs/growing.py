"""A job of the framework in argv[1] that grows, frees and grows again. It waits before its end."""

import sys

framework = sys.argv[1]

if framework == "jax":
    import jax

    for size in (1 << 20, 1 << 29):
        jax.numpy.ones(size).sum().block_until_ready()
    size = jax.devices("gpu")[0].memory_stats()["bytes_limit"]
elif framework == "cupy":
    import cupy

    for _ in range(2):
        blocks = [cupy.ones(256 << 20, "uint8") for _ in range(14)]
        square = cupy.ones((2048, 2048), "float32")
        assert (square @ square)[0, 0] == 2048
        del blocks
        cupy.get_default_memory_pool().free_all_blocks()
    size = cupy.cuda.Device().mem_info[1]
else:
    import torch

    layers = [torch.nn.Conv2d(3, 64, 3), torch.nn.ReLU(), torch.nn.Conv2d(64, 64, 3), torch.nn.ReLU()]
    network = torch.nn.Sequential(*layers).cuda()
    if framework == "ddp":
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
        network = torch.nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(network.parameters(), 0.01)
    loader = torch.utils.data.DataLoader([4, 32, 4, 32], batch_size=None, num_workers=2)
    for batch in loader:
        network(torch.randn(batch, 3, 224, 224, device="cuda")).mean().backward()
        optimizer.step()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    size = torch.cuda.mem_get_info()[1]

print("size", size >> 20, flush=True)
sys.stdin.readline()
