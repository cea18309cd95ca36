"""Trains a small model beside a ballast of argv[1] MiB. With argv[2], reports its speed over that many seconds."""

import sys
import time

import torch

ballast = torch.ones(int(sys.argv[1]) << 20, dtype=torch.uint8, device="cuda")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.ReLU(), torch.nn.Linear(4096, 1)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
inputs = torch.randn(8192, 1024, device="cuda")


def step():
    loss = torch.nn.functional.mse_loss(model(inputs), inputs[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


losses = [step() for _ in range(100)]
assert losses[-1] < losses[0]
print("trained", flush=True)
while len(sys.argv) > 2 and sys.stdin.readline():
    start, steps = time.monotonic(), 0
    while time.monotonic() - start < float(sys.argv[2]):
        step()
        steps += 1
    print("speed", steps / (time.monotonic() - start), flush=True)
