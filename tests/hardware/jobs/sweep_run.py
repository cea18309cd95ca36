"""One run of a sweep, with the seed in argv[1]. It trains a small model, beside a ballast of argv[2] MiB if given."""

import sys

import torch

torch.manual_seed(int(sys.argv[1]))
# Bit by bit, as activations and caches come.
ballast = [torch.ones(256 << 20, dtype=torch.uint8, device="cuda") for _ in range(sum(map(int, sys.argv[2:])) // 256)]
model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
inputs = torch.randn(1024, 256, device="cuda")
losses = []
for _ in range(300):
    loss = torch.nn.functional.mse_loss(model(inputs), inputs[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
assert losses[-1] < losses[0]
