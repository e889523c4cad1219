"""Count the arithmetic of a finished fastnet run, Muon's included: flops.py RUN_DIRECTORY

Convolutions count as plain ones, as on a GPU. Winograd's algorithm on CPUs does fewer.
"""

import json
import sys
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

import train_scratch

run = Path(sys.argv[1])
sys.argv[1:] = [f"@{run}/args.txt"]
args = train_scratch.parse_flags()
stored = torch.load(run / "last.pt", map_location="cpu", weights_only=True)
model = train_scratch.FastNet(len(stored["classes"]), args.width, torch.randn(9, 3, 8, 8))
sizes = [train_scratch.size_at(step / stored["step"], args) for step in range(stored["step"])]

total = 0
for size in set(sizes):
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(args.batch_size, 3, size, size)).sum().backward()
        for weight in model.parameters():
            if weight.ndim == 4:
                train_scratch.orthogonalise(weight.grad.flatten(1), torch.float32)
    total += counter.get_total_flops() * sizes.count(size)
print(json.dumps({"petaflops": total / 1e15}))
