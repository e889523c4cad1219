"""Sine episodes one after another in a plain loop. Under torchrun, each core takes its own.

sine_loop.py published|default EPISODES STEPS
"""

import json
import os
import sys
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import train_std

DEVICE = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"


def train(published, steps, rng):
    x, y = (
        torch.tensor(a).float().flatten(0, 1).to(DEVICE)
        for a in train_std.Sines().draw(rng, 10, 10)
    )
    width, layers, batch_size = (512, 3, 16) if published else (64, 3, 32)
    model = nn.Sequential()
    for inputs in [50] + [width] * (layers - 1):
        model.append(nn.Linear(inputs, width))
        model.extend([nn.BatchNorm1d(width), nn.ReLU()] if published else [nn.ReLU()])
    model.append(nn.Linear(width, 50)).to(DEVICE)
    if published:
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2000, 0.5)
    else:
        optimizer = torch.optim.AdamW(
            model.parameters(), lr=0.01, betas=(0.9, 0.9), weight_decay=0.3
        )
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    began = time.perf_counter()
    for _ in range(steps):
        batch = torch.randint(len(x), (batch_size,), device=DEVICE)
        loss = F.mse_loss(model(x[batch]), y[batch])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    loss.item()  # waits for a GPU
    return time.perf_counter() - began


if __name__ == "__main__":
    recipe, episodes, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    rng = np.random.default_rng(int(os.environ["RANK"]))
    seconds = sum(train(recipe == "published", steps, rng) for _ in range(episodes))
    if os.environ["RANK"] == "0":
        print(json.dumps({"seconds_a_step": seconds / episodes / steps}))
