"""A fixed model under the plain DDP loop, Lightning or Accelerate. Launch it with torchrun.

All three read the same ImageFolder through torchvision's usual transforms. None evaluates, logs
or saves. All use bf16 autocast where the hardware has it, and on a GPU, TF32 and pinned memory.
"""

import argparse
import itertools
import json
import os
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import datasets, transforms

import train_scratch

GPU = torch.cuda.is_available()
BF16 = GPU or torch.cpu._is_avx512_bf16_supported()
step_ends = []


def end_step():
    if GPU and len(step_ends) + 1 in (args.warmup, args.steps):
        torch.cuda.synchronize()
    step_ends.append(time.perf_counter())


def make_loader(sharded):
    augment = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
    convert = [transforms.ToTensor(), transforms.Normalize([0.49, 0.48, 0.45], [0.25, 0.24, 0.26])]
    images = datasets.ImageFolder(f"{args.data}/train", transforms.Compose(augment + convert))
    ranks = int(os.environ["WORLD_SIZE"])
    return DataLoader(
        images,
        batch_size=args.batch_size // ranks,
        sampler=DistributedSampler(images) if sharded else None,
        shuffle=not sharded,
        num_workers=max(1, min(12, os.cpu_count() // ranks)),
        persistent_workers=True,
        pin_memory=GPU,
        drop_last=True,
    )


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=5e-5)


def plain(model):
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if GPU else "cpu")
    dist.init_process_group("nccl" if GPU else "gloo")
    model = torch.nn.parallel.DistributedDataParallel(model.to(device))
    optimizer = make_optimizer(model)
    for images, labels in itertools.islice(make_loader(sharded=True), args.steps):
        images, labels = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
        with torch.autocast(device.type, torch.bfloat16, enabled=BF16):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        end_step()


def accelerate(model):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=not GPU, mixed_precision="bf16" if BF16 else "no")
    assert accelerator.num_processes == int(os.environ["WORLD_SIZE"])
    model, optimizer, loader = accelerator.prepare(model, make_optimizer(model), make_loader(False))
    for images, labels in itertools.islice(loader, args.steps):
        accelerator.backward(F.cross_entropy(model(images), labels))
        optimizer.step()
        optimizer.zero_grad()
        end_step()


def lightning(model):
    from lightning import LightningModule, Trainer

    class Classifier(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, index):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def on_train_batch_end(self, *_):
            end_step()

        def configure_optimizers(self):
            return make_optimizer(self.model)

    Trainer(
        devices=int(os.environ["WORLD_SIZE"]),
        strategy="ddp",
        precision="bf16-mixed" if BF16 else "32-true",
        max_steps=args.steps,
        barebones=True,
    ).fit(Classifier(), make_loader(sharded=False))


if __name__ == "__main__":
    peers = {"plain": plain, "accelerate": accelerate, "lightning": lightning}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=peers)
    parser.add_argument("data")
    parser.add_argument("--model", required=True)
    for name in ("--batch_size", "--warmup", "--steps"):
        parser.add_argument(name, type=int, required=True)
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high" if GPU else "highest")
    peers[args.peer](train_scratch.build_model(args, 10, None))
    if os.environ["RANK"] == "0":
        seconds = step_ends[-1] - step_ends[args.warmup - 1]
        print(json.dumps({"speed": (args.steps - args.warmup) * args.batch_size / seconds}))
    if dist.is_initialized():
        dist.destroy_process_group()
