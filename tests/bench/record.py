"""The training time of airbench94_muon's layer shapes: 200 steps at batch 2,000, one process.

On a CPU it times three steps and scales: in fp32, or under autocast with `record.py bf16`. On a
GPU it runs them all, compiled and in half precision as airbench is published. Loading,
augmentation and Muon's own work are left out.
"""

import json
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

STEPS, BATCH = 200, 2000


def build():
    net = nn.Sequential(nn.Conv2d(3, 24, 2).requires_grad_(False), nn.GELU())
    for inputs, width in [(24, 64), (64, 256), (256, 256)]:
        net.extend([nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.MaxPool2d(2)])
        net.extend([nn.BatchNorm2d(width), nn.GELU()])
        net.append(nn.Conv2d(width, width, 3, padding=1, bias=False))
        net.extend([nn.BatchNorm2d(width), nn.GELU()])
    return net.extend([nn.MaxPool2d(3), nn.Flatten(), nn.Linear(256, 10, bias=False)])


def main():
    gpu = torch.cuda.is_available()
    layout = {"device": "cuda" if gpu else "cpu", "memory_format": torch.channels_last}
    layout["dtype"] = torch.float16 if gpu else torch.float32
    torch.backends.cudnn.benchmark = True
    net, images = build().to(**layout), torch.randn(BATCH, 3, 32, 32).to(**layout)
    labels = torch.randint(10, (BATCH,), device=images.device)
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-3, momentum=0.85, nesterov=True)
    if gpu:
        net = torch.compile(net, mode="max-autotune")

    def train(steps):
        began = time.perf_counter()
        for _ in range(steps):
            with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in sys.argv[1:]):
                loss = F.cross_entropy(net(images), labels, label_smoothing=0.2)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # waits for a GPU
        return (time.perf_counter() - began) / steps

    train(5 if gpu else 1)
    seconds = STEPS * train(STEPS if gpu else 3)
    with FlopCounterMode(display=False) as counter:
        build()(torch.zeros(2, 3, 32, 32)).sum().backward()
    petaflops = counter.get_total_flops() / 2 * BATCH * STEPS / 1e15
    print(json.dumps({"training_seconds": seconds, "petaflops": petaflops}))


if __name__ == "__main__":
    main()
