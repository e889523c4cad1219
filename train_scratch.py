"""Classification from scratch: a whole DDP training loop, with the data set on the device.

    torchrun --nproc_per_node 2 train_scratch.py
    torchrun --nproc_per_node 2 train_scratch.py --dataset cifar10
    torchrun --nproc_per_node 2 train_scratch.py --dataset cifar100 --model wrn40_2

torchrun starts this file once for each process, or rank. Small images fit in memory, so there is
no DataLoader: every rank holds them all, works out the same batch, and trains on its share.
Ctrl-C saves and stops, and the same command continues. Read as far as you need:

1. The lesson: main, with the whole loop.
2. The rest of DDP: evaluate, join_ranks and wrap_in_ddp.
3. What to edit: build_model, the optimizers, augmentation and the flags.
4. What you can skip: reading images, and speed-ups for CPUs.

The default net and its recipe grow out of Keller Jordan's airbench.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import io
import itertools
import math
import os
import platform
import re
import socket
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from datetime import timedelta
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torchvision import datasets, models

import common
from common import Flags, Record, UserError, number, one_of

# ---- 1. The lesson -------------------------------------------------------------------------------


def main() -> None:
    args = parse_flags()
    device = join_ranks(args)
    run = common.RunDirectory(args, __file__)  # finds the checkpoint to start from, if there is one
    args = parse_flags(run.stored_flags())  # a flag that is left out takes the stored value
    data = Data(args, run.checkpoint, device)

    common.seed_torch(args.seed, "weights")
    model = build_model(args, len(data.classes), data.sample())
    fill_in_recipe(args, model, len(data.train.labels))  # the flags that were left out
    run.load_weights(model, data.classes)  # under --weights
    model = prepare_model(model, device, args)
    precision = choose_precision(args, device)
    optimizers = build_optimizers(model, args, precision)  # one, or Muon beside AdamW

    steps_per_epoch = len(data.train.labels) // args.batch_size
    last_step = 0 if args.eval_only else args.epochs * steps_per_epoch
    run.start(args, data.facts, last_step, steps_per_epoch)
    if run.result:  # it has finished already
        return

    meter = common.Meter()  # sums each metric here, and over all ranks when asked for means
    predictions = common.Predictions(data.listing.test, data.classes, device)
    vote = common.StopVote()  # from now on, Ctrl-C and SIGTERM only ask for a stop
    state = {"model": model, "meter": meter, "losses": data.losses, **optimizers}
    done = run.restore(state)  # all that is in `state` is saved and restored
    parameters = sum(weight.numel() for weight in model.parameters())
    run.say(f"{data.listing.summary()}\n{parameters:,} parameters, trained in {precision}")
    ddp_model = wrap_in_ddp(model, data.sample()[:1], args)

    # The first iteration trains nothing: it scores --weights, or repeats a stopped evaluation.
    for step in range(done, last_step + 1):
        epoch = step / steps_per_epoch
        keep_epoch = step > 0 and args.keep_every and epoch % args.keep_every == 0  # as a file
        evaluation_due = epoch % args.eval_every == 0 or keep_epoch or step == last_step
        if step == 0 and not args.eval_only:  # random weights are not worth scoring
            evaluation_due = args.weights is not None

        if step > done:
            progress = (step - 1) / last_step
            indices, images, labels = my_share_of_batch(data, step, progress, args)
            lr = set_learning_rate(optimizers, progress, args)
            # Randomness is keyed by step, so a resume draws the same and has no generator to save.
            common.seed_torch(args.seed, "dropout", step, dist.get_rank())
            with torch.autocast(device.type, precision, enabled=precision != torch.float32):
                logits = ddp_model(images).float()
            loss = F.cross_entropy(
                logits, labels, reduction="sum", label_smoothing=args.label_smoothing
            )
            # During backward(), DDP averages the gradients: it adds them up over the ranks, and
            # divides by their number. We want that sum divided by the whole batch's size, so we
            # scale the loss. A mean over each share would be wrong whenever shares are uneven.
            (loss * dist.get_world_size() / args.batch_size).backward()
            for optimizer in optimizers.values():
                optimizer.step()  # the same step on every rank, so the weights stay the same
                optimizer.zero_grad()

            remember_losses(data, indices, logits, args)  # later batches favour the hard images
            meter.add(len(labels), loss=loss, **common.classification_sums(logits, labels))
            if evaluation_due or (args.print_freq and step % args.print_freq == 0):
                run.report("train", step, meter.means() | {"lr": lr})

        if evaluation_due and (metrics := evaluate(model, data, predictions, vote, args)):
            run.report("eval", step, metrics)
            run.save(step, state, keep_epoch)  # all ranks call it, and rank 0 writes
            if step == last_step:
                return run.finish(predictions)

        # A rank that stopped alone would leave the others waiting for its gradients, so they vote.
        stop = vote.stop_due() or step - done == args.stop_after
        if stop or vote.save_due():  # also every two minutes, in case of a kill with no warning
            run.save(step, state)
        if stop:
            return run.say_stopped(step)


# ---- 2. The rest of DDP --------------------------------------------------------------------------


@torch.no_grad()
def evaluate(
    model: nn.Module,
    data: Data,
    predictions: common.Predictions,
    vote: common.StopVote,
    args: Flags,
) -> Record | None:
    """Count every image once, or return None if told to stop.

    This takes the bare model: DDP's forward sends buffers to all ranks, and a share may be empty.
    """
    for buffer in model.buffers():  # each rank has its own BatchNorm statistics; rank 0's are saved
        dist.broadcast(buffer, src=0)
    model.eval()
    meter = common.Meter()
    for batch in torch.arange(len(data.listing.test)).split(args.batch_size):
        if vote.stop_due():
            return None
        chosen = common.share(batch)
        if len(chosen):
            images, labels = data.for_evaluation(chosen)
            logits = model(images)
            predictions.add(chosen, logits, labels)
            sums = common.classification_sums(logits, labels)
            if args.tta:  # test-time augmentation
                both_views = logits + model(images.flip(3))
                sums["top1_tta"] = common.classification_sums(both_views, labels)["top1"]
            meter.add(len(labels), loss=F.cross_entropy(logits, labels, reduction="sum"), **sums)
    model.train()
    metrics = meter.means()
    return metrics if predictions.has_labels else {"count": metrics["count"]}


def join_ranks(args: Flags) -> torch.device:
    """Join the processes that torchrun started, and return this one's device."""
    # device_count alone also counts GPUs whose driver is too old to start.
    gpus = torch.cuda.device_count() if args.device != "cpu" and torch.cuda.is_available() else 0
    device, backend = torch.device("cpu"), "gloo"
    if gpus:
        device = torch.device("cuda", int(os.getenv("LOCAL_RANK", "0")) % gpus)
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # TF32
        if int(os.getenv("LOCAL_WORLD_SIZE", "1")) <= gpus and dist.is_nccl_available():
            backend = "cpu:gloo,cuda:nccl"  # NCCL carries GPU tensors, if no ranks share a GPU
    common.choose_kernels(args.deterministic)
    store, rank, world_size = common.rendezvous()  # where ranks swap addresses, from torchrun
    limit = timedelta(minutes=10)  # on waiting for a rank that hangs; the default is half an hour
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=limit)
    if args.device == "cuda" and not gpus:
        raise UserError("--device cuda was asked for, but torch sees no GPU")
    return device


def wrap_in_ddp(model: nn.Module, example: Tensor, args: Flags) -> Any:
    """DDP copies rank 0's weights to all ranks now, and averages gradients in each backward()."""
    keep_freed_memory()  # a speed-up for CPUs
    ddp_model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    # DDP sends gradients in buckets, and repacks those after its first backward pass. That changes
    # how sums round, so get it over with here, or a resumed run would not give the same bits.
    ddp_model.eval()(example).sum().backward()
    ddp_model.train().zero_grad()
    return torch.compile(ddp_model, dynamic=False) if args.compile else ddp_model


def choose_precision(args: Flags, device: torch.device) -> torch.dtype:
    """Use bf16 only where the hardware has it: emulated, it is far slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # --sync_bn gives one curve on any number of ranks, but only with fp32's digits
        native = torch.cpu._is_avx512_bf16_supported() and not args.sync_bn
    return torch.bfloat16 if common.broadcast(native) else torch.float32  # nodes may differ


# ---- 3. What to edit -----------------------------------------------------------------------------


def build_model(args: Flags, classes: int, sample: Tensor) -> nn.Module:
    """Return any module that maps (batch, 3, size, size) images to (batch, classes) logits."""
    if args.model == "fastnet":
        return FastNet(classes, args.width, sample)
    if match := re.fullmatch(r"wrn([1-9]\d{1,2})_([1-9]\d?)", args.model):
        depth, widen = map(int, match.groups())
        if depth % 6 != 4:
            raise UserError(f"--model {args.model}: the depth must be one of 10, 16, 22, 28...")
        return WideResNet(depth, widen, classes)
    if args.model not in models.list_models(models, include=["res*", "wide_res*"]):
        raise UserError(f"--model {args.model} is not fastnet, wrnD_K or a torchvision ResNet")
    model = models.get_model(args.model, num_classes=classes)
    model.conv1, model.maxpool = conv3x3(3, 64), nn.Identity()  # the stock stem shrinks fourfold
    return model


def conv3x3(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)


def fast_layer(inputs: int, outputs: int, pool: bool = False) -> nn.Sequential:
    conv, norm = conv3x3(inputs, outputs), nn.BatchNorm2d(outputs, momentum=0.4)
    nn.init.dirac_(conv.weight[:inputs])  # the first filters start as the identity
    norm.weight.requires_grad = False
    return nn.Sequential(conv, nn.MaxPool2d(2) if pool else nn.Identity(), norm, nn.SiLU())


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class FastNet(nn.Module):
    """A fixed layer that whitens 2x2 patches, then three stages that each halve the image."""

    whitening: Tensor

    def __init__(self, classes: int, width: int, sample: Tensor) -> None:
        super().__init__()
        patches = F.unfold(sample.cpu(), 2).transpose(0, 1).flatten(1).double()
        variances, directions = torch.linalg.eigh(patches @ patches.T / patches.shape[1])
        filters = (directions / (variances + 0.002).sqrt()).T.reshape(12, 3, 2, 2).float()
        self.register_buffer("whitening", torch.cat([filters, -filters]))  # SiLU keeps one sign
        narrow, middle = max(24, width // 6), width * 2 // 3
        self.stages = nn.Sequential(
            fast_layer(24, narrow, pool=True),
            fast_layer(narrow, narrow),
            fast_layer(narrow, middle, pool=True),
            Residual(fast_layer(middle, middle), fast_layer(middle, middle)),
            fast_layer(middle, width, pool=True),
            Residual(fast_layer(width, width), fast_layer(width, width)),
        )
        self.head = nn.Linear(width, classes, bias=False)
        nn.init.normal_(self.head.weight, std=1 / width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stages(F.silu(F.conv2d(x, self.whitening)))
        return self.head(x.flatten(2).max(2).values / 6)


class WideBlock(nn.Module):
    """The pre-activation block of Zagoruyko and Komodakis's wide ResNet."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True))
        self.body = nn.Sequential(
            conv3x3(inputs, outputs, stride),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            conv3x3(outputs, outputs),
        )
        self.project = None
        if inputs != outputs:
            self.project = nn.Conv2d(inputs, outputs, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activate(x)
        return self.body(activated) + (self.project(activated) if self.project else x)


class WideResNet(nn.Sequential):
    def __init__(self, depth: int, widen: int, classes: int) -> None:
        super().__init__(conv3x3(3, 16))
        inputs = 16
        for stage, block in itertools.product(range(3), range((depth - 4) // 6)):
            outputs = 16 * widen * 2**stage
            self.append(WideBlock(inputs, outputs, stride=2 if stage > 0 and block == 0 else 1))
            inputs = outputs
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out")
        self.extend([nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1)])
        self.extend([nn.Flatten(), nn.Linear(inputs, classes)])


BUILT_IN: dict[type, str] = {FastNet: "fastnet", WideResNet: "classic", models.ResNet: "classic"}


def prepare_model(model: nn.Module, device: torch.device, args: Flags) -> nn.Module:
    """Move the model to the device. Only the built-in models are changed for speed."""
    ranks = dist.get_world_size()
    starved = ranks > 1 and starves_batch_norm(model, args.batch_size // ranks, args.image_size)
    if args.sync_bn or starved:
        model = synchronise_batch_norm(model, device)
    if type(model) in BUILT_IN:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if device.type == "cpu" and not args.sync_bn:  # cuDNN has its own
            use_winograd(model)
    return model.to(device)


def build_optimizers(model: nn.Module, args: Flags, precision: torch.dtype) -> dict[str, Optimizer]:
    """Return the optimizers, each under its name in the checkpoint."""
    weights = list(model.parameters())
    options = {"lr": args.lr, "weight_decay": args.wd, "fused": True}
    if args.optimizer == "sgd":
        return {"optimizer": torch.optim.SGD(weights, momentum=0.9, **options)}
    if args.optimizer == "adamw":
        return {"optimizer": torch.optim.AdamW(weights, **options)}
    filters = {"params": [w for w in weights if w.ndim == 4 and w.requires_grad]}
    others = {"params": [w for w in weights if w.ndim != 4 or not w.requires_grad]}
    options["lr"] /= 6  # biases and the head want smaller steps
    adamw = torch.optim.AdamW([others], betas=(0.85, 0.99), **options)
    return {"muon": Muon([filters], args.lr, precision), "optimizer": adamw}


def set_learning_rate(optimizers: dict[str, Optimizer], progress: float, args: Flags) -> float:
    """Set and return the rate for this fraction of the way through the run."""
    milestones = common.fit_milestones(args.lr_decay_milestones, args.epochs, [120, 150, 180], 200)
    cuts = sum(progress >= epoch / args.epochs for epoch in milestones)
    factor = {
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "multistep": 0.1**cuts,
    }[args.scheduler]
    for optimizer in optimizers.values():
        for group in optimizer.param_groups:
            group["lr"] = optimizer.defaults["lr"] * factor
    return args.lr * factor


class Muon(Optimizer):
    """Orthogonalised momentum for convolution filters (Jordan et al., 2024)."""

    def __init__(self, filters: Any, lr: float, precision: torch.dtype) -> None:
        super().__init__(filters, {"lr": lr, "momentum": 0.7})
        self.precision = precision

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        # Orthogonalising is costly, so the ranks take layers in turn, and send each other results.
        updates = []
        for index, weight in enumerate(group["params"]):
            owner = index % dist.get_world_size()
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
            momentum = self.state[weight]["momentum"].mul_(group["momentum"]).add_(weight.grad)
            if owner == dist.get_rank():
                nesterov = weight.grad.add(momentum, alpha=group["momentum"])
                update = orthogonalise(nesterov.flatten(1), self.precision).view(weight.shape)
            else:
                update = weight.new_empty(weight.shape, dtype=self.precision)
            updates.append((weight, owner, update))
        for weight, owner, update in updates:
            dist.broadcast(update, src=owner)
            weight.mul_(len(weight) ** 0.5 / (weight.norm() + 1e-12))  # a fixed norm, for decay
            weight.sub_(update, alpha=group["lr"])


def orthogonalise(matrix: Tensor, precision: torch.dtype) -> Tensor:
    """Push every singular value towards 1 with three Newton-Schulz steps."""
    matrix = (matrix / (matrix.norm() + 1e-12)).to(precision)
    gram = matrix @ matrix.T
    factors: list[Tensor] = []  # worked out on the small, square Gram matrix, and applied once
    for _ in range(3):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315))
        factors[-1].diagonal().add_(3.4445)
    return torch.linalg.multi_dot([*reversed(factors), matrix])


def my_share_of_batch(data: Data, step: int, progress: float, args: Flags) -> tuple[Tensor, ...]:
    """Return the whole batch's indices, and this rank's images and labels.

    Neither the batch, nor what an image looks like, depends on the rank.
    """
    count = len(data.train.labels)
    skipped = args.skip_easy if 0.2 <= progress < 0.98 else 0  # BatchNorm ends on a fair sample
    drawn = min(count, round(args.batch_size / (1 - skipped)))
    epoch, position = divmod(step - 1, count // drawn)
    order, corners, flips = plan_epoch(args.seed, epoch, count, args.shift, data.mean.device)
    batch = mostly_hardest(order[position * drawn :][:drawn], data.losses, args.batch_size)
    chosen = common.share(batch)

    # To shift an image, pad it with its reflection, and take one of all the crops of its size.
    padded = F.pad(data.train.images[chosen].contiguous(), [args.shift] * 4, mode="reflect")
    crops = padded.unfold(2, args.image_size, 1).unfold(3, args.image_size, 1)
    tops, lefts = corners[chosen].T
    images = crops[torch.arange(len(chosen), device=chosen.device), :, tops, lefts]
    if not args.no_flip:
        images = torch.where(flips[chosen].view(-1, 1, 1, 1), images.flip(3), images)
    images = data.normalise(images)
    if (size := size_at(progress, args)) < args.image_size:
        images = F.interpolate(images, size, mode="bilinear", antialias=True)
    return batch, images, data.train.labels[chosen]


def size_at(progress: float, args: Flags) -> int:
    """At first, small images teach as much for less."""
    for scale, until in zip(args.start_scale, (0.25, 0.65), strict=False):
        if progress < until:
            return max(16, round(args.image_size * scale))
    return args.image_size


def mostly_hardest(drawn: Tensor, losses: Tensor, count: int) -> Tensor:
    """Keep `count` images: the hardest, and a quarter at random so that none is forgotten."""
    hardest = losses[drawn].argsort(descending=True, stable=True)[: count * 3 // 4]
    is_hard = torch.zeros_like(drawn).index_fill(0, hardest, 1)
    kept = is_hard.argsort(descending=True, stable=True)[:count]
    return drawn[kept.sort().values]  # shuffled as they came, so that all shares are alike


def remember_losses(data: Data, batch: Tensor, logits: Tensor, args: Flags) -> None:
    """Note each image's loss on every rank, since all must choose the same batches."""
    if args.skip_easy:
        labels = data.train.labels[common.share(batch)]
        losses = torch.zeros_like(batch, dtype=torch.float32)
        common.share(losses).copy_(F.cross_entropy(logits.detach(), labels, reduction="none"))
        dist.all_reduce(losses)  # each rank adds its share, and has zeros for the rest
        data.losses[batch] = losses


@functools.lru_cache(maxsize=1)
def plan_epoch(seed: int, epoch: int, count: int, shift: int, device: torch.device) -> list[Tensor]:
    """Return the order of the images, and each one's crop corner and whether it is mirrored."""
    rng = common.generator(seed, "epoch", epoch)
    order = rng.permutation(count)
    corners = rng.integers(2 * shift + 1, size=(count, 2))
    # Flipping on alternate epochs shows both views sooner than a coin toss does.
    flips = (common.generator(seed, "flip").random(count) < 0.5) ^ (epoch % 2 == 1)
    return [torch.from_numpy(array).to(device) for array in (order, corners, flips)]


LEARNING_RATES = {"muon": 0.11, "sgd": 0.1, "adamw": 0.002}
SMALL_SET = 40_000  # with fewer images, skipping some and shrinking the rest costs several points
RECIPE_NAMES = ("fastnet", "small set", "classic", "your own")
RECIPES: dict[str, tuple[Any, Any, Any, Any]] = {  # a flag's default in each of those
    "epochs": (11, 9, 200, 30),
    "batch_size": (500, 250, 256, 128),
    "optimizer": ("muon", "muon", "sgd", "adamw"),
    "wd": (0.0, 0.0, 5e-5, 0.01),
    "scheduler": ("linear", "linear", "multistep", "cosine"),
    "label_smoothing": (0.2, 0.3, 0.0, 0.0),
    "shift": (2, 2, 4, 2),
    "start_scale": ([0.53, 0.75], [0.75], [1.0], [1.0]),
    "skip_easy": (0.45, 0.0, 0.0, 0.0),
}


def parse_flags(stored: Iterable[str] = ()) -> Flags:
    free = "data_root device compile print_freq eval_every tta keep_every"  # to change on a resume
    parser = common.FlagParser(__doc__, named_after="dataset model log_tag", free=free)
    parser.from_weights, parser.to_score = {"model", "width", "image_size"}, {"dataset"}
    parser.to_save_memory = "lower --batch_size, --image_size or --width"
    count, amount = number(int, 1), number(float, 0)

    add = parser.add_argument_group("data").add_argument
    known = f"{', '.join(DATASETS)} or a folder (%(default)s)"
    add("--dataset", type=common.name_or_path(*DATASETS), default="shapes", help=known)
    add("--data_root", type=common.full_path, default="data", help="for downloads (%(default)s)")
    add("--image_size", type=number(int, 16, 512), help="in pixels (32; MNISTs, 28; shapes, 24)")
    add("--no_flip", action="store_true", help="never mirror images (always so for mnist)")

    add = parser.add_argument_group("model").add_argument
    add("--device", **one_of(["auto", "cpu", "cuda"]), default="auto", help="(%(default)s)")
    add("--model", type=str.lower, default="fastnet", help="or wrn40_2, resnet18... (%(default)s)")
    add("--width", type=number(int, 16, 4096), help="fastnet's last channels (288; shapes, 72)")
    add("--sync_bn", action="store_true", help="BatchNorm over all ranks' images")
    add("--compile", action="store_true", help="use torch.compile")

    heading = f"Defaults: (fastnet, fastnet on under {SMALL_SET:,} images, ResNets, your own)."
    add = parser.add_argument_group("training", heading).add_argument
    add("--epochs", type=count, help=f"{RECIPES['epochs']}, or up to 100 to make 160 steps")
    add("--batch_size", type=count, help=f"across ranks {RECIPES['batch_size']}")
    add("--optimizer", **one_of(list(LEARNING_RATES)), help=f"{RECIPES['optimizer']}")
    add("--lr", type=amount, help=f"({common.describe(LEARNING_RATES)}; muon on a small set, 0.14)")
    add("--wd", type=amount, help=f"weight decay {RECIPES['wd']}")
    add("--scheduler", **one_of(["linear", "multistep", "cosine"]), help=f"{RECIPES['scheduler']}")
    add("--lr_decay_milestones", type=common.milestones, help="in epochs (60%%, 75%%, 90%%)")
    add("--label_smoothing", type=number(float, 0, 1), help=f"{RECIPES['label_smoothing']}")
    add("--shift", type=number(int, 0, 15), help=f"move images, in pixels {RECIPES['shift']}")
    scales = f"image size until 25%% of the run, and until 65%% {RECIPES['start_scale']}"
    add("--start_scale", type=number(float, 0.1, 1), nargs="+", help=scales)
    add("--skip_easy", type=number(float, 0, 0.9), help=f"of each pass {RECIPES['skip_easy']}")

    add = parser.add_argument_group("reports").add_argument
    add("--print_freq", "-p", type=number(int, 0), default=20, help="in steps (%(default)s)")
    add("--eval_every", type=count, help="in epochs (1; fastnet, a third of --epochs)")
    add("--tta", action="store_true", help="also report accuracy averaged with the mirror image")
    add("--keep_every", type=count, default=0, help="keep a checkpoint every so many epochs")

    args = parser.parse(stored, classifier=True)
    if args.eval_only and not (args.weights or args.resume):
        parser.error("--eval_only needs --weights or --resume")
    if len(args.start_scale or []) > 2:
        parser.error("--start_scale takes one or two sizes")
    if args.sync_bn and args.skip_easy is None:  # rounding can tip a choice, and so the curve
        args.skip_easy = 0.0
    args.no_flip |= args.dataset == "mnist"
    sizes = {"shapes": 24, "mnist": 28, "fashion_mnist": 28}
    args.image_size = args.image_size or sizes.get(args.dataset, 32)
    if args.model == "fastnet":
        args.width = args.width or (72 if args.dataset == "shapes" else 288)
    elif args.width and not stored:
        parser.error(f"--width is for fastnet, not {args.model}")
    return args


def fill_in_recipe(args: Flags, model: nn.Module, examples: int) -> None:
    """Give the flags that were left out the defaults that suit the model and the data."""
    recipe = BUILT_IN.get(type(model), "your own")
    if recipe == "fastnet" and examples < SMALL_SET:
        recipe = "small set"
    epochs_given = args.epochs is not None
    for name, defaults in RECIPES.items():
        if getattr(args, name) is None:
            setattr(args, name, defaults[RECIPE_NAMES.index(recipe)])
    if args.lr is None:
        few_steps = recipe == "small set" and args.optimizer == "muon"  # so they must be longer
        args.lr = 0.14 if few_steps else LEARNING_RATES[args.optimizer]
    args.batch_size = min(args.batch_size, examples)
    if not epochs_given:  # a small set needs more passes
        enough = math.ceil(160 / (examples // args.batch_size))
        args.epochs = max(args.epochs, min(enough, 100))
    if args.eval_every is None:  # on so short a run, evaluating each epoch would add a tenth
        args.eval_every = math.ceil(args.epochs / 3) if isinstance(model, FastNet) else 1
    least = max(2, dist.get_world_size())  # BatchNorm needs two images, and each rank one
    if args.batch_size < least and not args.eval_only:
        raise UserError(f"a batch of {args.batch_size} is too small: --batch_size must be {least}+")


# ---- 4. What you can skip: the data set on the device --------------------------------------------

DOWNLOADS = {
    "cifar10": datasets.CIFAR10,
    "cifar100": datasets.CIFAR100,
    "mnist": datasets.MNIST,
    "fashion_mnist": datasets.FashionMNIST,
}
DATASETS = ("shapes", *DOWNLOADS)
MOST_BYTES = 8e9  # of pixels, on every rank


class Split(NamedTuple):
    images: Tensor  # (count, 3, size, size)
    labels: Tensor


class Data:
    """The whole data set, on the device as uint8."""

    def __init__(self, args: Flags, checkpoint: Record, device: torch.device) -> None:
        self.listing = listing = list_data(args, checkpoint)
        self.classes, self.size, self.device = listing.classes, args.image_size, device
        train, test = listing.train, listing.test
        if args.eval_only:  # the test images stream, and a few of them do to build the model with
            few = [test[row] for row in range(0, len(test), len(test) // 500 + 1)]
            needs_statistics = train and "mean" not in checkpoint
            train, test = train if needs_statistics else few, []
        size = (len(train) + len(test)) * 3 * self.size**2
        if size > MOST_BYTES:
            sizes = f"takes {size / 1e9:.1f} GB, over the limit of {MOST_BYTES / 1e9:.0f}"
            raise UserError(f"{args.dataset} {sizes}; train_amp.py streams images from disk")
        self.train, self.test = (self.decode(split, together=True) for split in (train, test))
        if listing.record and not args.eval_only:
            listing.record["trained"].add(common.share(torch.arange(len(train))))
        self.losses = torch.full_like(self.train.labels, 99, dtype=torch.float32)  # unseen is hard
        if checkpoint.get("examples") != listing.facts()["examples"]:  # --resume on other images
            checkpoint.pop("losses", None)
        statistics = checkpoint if "mean" in checkpoint else channel_statistics(self.train.images)
        mean, std = statistics["mean"], statistics["std"]
        self.facts = listing.facts() | {"mean": mean, "std": std}  # for the checkpoint
        self.mean, self.std = torch.tensor([mean, std], device=device).view(2, 3, 1, 1)

    def decode(self, samples: Samples, together: bool) -> Split:
        """Turn (image, label) pairs into tensors. `together`, each rank decodes only a share."""
        images = torch.empty(len(samples), self.size, self.size, 3, dtype=torch.uint8)
        pixels, rows = images.numpy(), torch.arange(len(samples))

        def fill(row: int) -> None:
            image = open_image(samples[row][0], self.size)
            pixels[row] = ImageOps.fit(image, (self.size, self.size))

        try:
            with ThreadPool(decoding_threads(samples)) as pool:
                pool.map(fill, (common.share(rows) if together else rows).tolist())
        except UserError:
            refuse_unreadable(self.listing, self.size)
            raise
        if together:  # hand each share to the other ranks
            for rank, part in enumerate(images.tensor_split(dist.get_world_size())):
                dist.broadcast(part, src=rank)
        labels = torch.tensor([samples[row][1] for row in rows.tolist()], device=self.device)
        return Split(images.to(self.device).permute(0, 3, 1, 2), labels)

    def for_evaluation(self, rows: Tensor) -> Split:
        if len(self.test.labels):
            return Split(self.normalise(self.test.images[rows]), self.test.labels[rows])
        samples = [self.listing.test[row] for row in rows.tolist()]
        images, labels = self.decode(samples, together=False)
        return Split(self.normalise(images), labels)

    def normalise(self, images: Tensor) -> Tensor:
        return (images.contiguous() / 255 - self.mean) / self.std

    def sample(self) -> Tensor:
        """Return about a million pixels' worth of training images, from every class."""
        return self.normalise(self.train.images[:: math.ceil(self.train.images.numel() / 3e6)])


def decoding_threads(samples: Samples) -> int:
    """Threads pay on photos. On tiny images, they would only queue for Python's lock."""
    first = samples[0][0] if len(samples) else None
    if not (isinstance(first, str) and os.path.isfile(first) and os.path.getsize(first) > 10_000):
        return 1
    cores = (os.cpu_count() or 1) / int(os.getenv("LOCAL_WORLD_SIZE", "1"))
    return min(8, math.ceil(cores))


def list_data(args: Flags, checkpoint: Record) -> Listing:
    if args.dataset == "shapes":
        classes = ["disc", "ring", "square", "triangle", "cross", "moon"]
        return Listing(draw_shapes(2250, "train"), draw_shapes(300, "test"), classes, "built in")
    if args.dataset in DOWNLOADS:
        return download(args.dataset, args.data_root)
    return list_folder(Path(args.dataset), checkpoint, args.eval_only)


def channel_statistics(images: Tensor) -> dict[str, list[float]]:
    """Return each channel's mean and deviation from a histogram, which needs no float copy."""
    counts = torch.stack([images[:, c].flatten().bincount(minlength=256) for c in range(3)])
    chances = counts.cpu().double() / images[:, 0].numel()
    levels = torch.arange(256).double() / 255
    mean = chances @ levels
    variance = (chances @ levels**2 - mean**2).clamp(min=1e-4)  # a channel may be constant
    return {"mean": mean.tolist(), "std": variance.sqrt().tolist()}


def draw_shapes(count: int, split: str) -> list[tuple[np.ndarray, int]]:
    """Draw the built-in set. Place, size, angle and colour vary, so only the outline tells."""
    rng = common.generator(0, f"shapes {split}")
    y, x = np.mgrid[-1:1:24j, -1:1:24j]
    samples = []
    for label in np.arange(count) % 6:
        centre = complex(*rng.uniform(-0.25, 0.25, 2))
        z = (x + 1j * y - centre) * np.exp(1j * rng.uniform(0, 2 * np.pi)) / rng.uniform(0.5, 0.75)
        u, v = abs(z.real), abs(z.imag)
        inside = (
            abs(z) < 0.9,  # disc
            abs(abs(z) - 0.8) < 0.2,  # ring
            np.maximum(u, v) < 0.75,  # square
            (z.imag > -0.55) & (z.imag + 1.7 * u < 1.1),  # triangle
            (np.minimum(u, v) < 0.25) & (abs(z) < 1),  # cross
            (abs(z) < 1) & (abs(z - 0.6) > 0.8),  # moon
        )[label]
        paper = rng.uniform(0, 255, 3)
        ink = (paper + rng.uniform(80, 175, 3)) % 255
        pixels = np.where(inside[..., None], ink, paper) + rng.normal(0, 12, (24, 24, 3))
        samples.append((pixels.clip(0, 255).astype(np.uint8), int(label)))
    return samples


# ---- 4. What you can skip: reading images (the same in both classifiers) -------------------------

EXTENSIONS = (*datasets.folder.IMG_EXTENSIONS, ".jfif", ".gif", ".avif", ".heic")
STRAY = (".", "__MACOSX")  # how the names of files and folders to ignore begin
EVALUATION = ("val", "valid", "validation", "test", "testing")  # a split's names, best first
Samples = Sequence[tuple[Any, int]]  # each a path, an array or a PIL image, with its label


class Listing(NamedTuple):
    train: Samples
    test: Samples
    classes: list[str]
    source: str  # of the images to evaluate
    record: Record = {}  # of the files that are trained on, if the rest are held out

    def facts(self) -> Record:
        counts = (len(self.train), len(self.test))
        return {"classes": self.classes, "examples": counts, **self.record}

    def summary(self) -> str:
        names = ", ".join(self.classes[:8]) + (", ..." if self.classes[8:] else "")
        counts = f"{len(self.train)} training images, {len(self.test)} {self.source}"
        return f"{len(self.classes)} classes ({names}), {counts}"


def download(name: str, root: Path) -> Listing:
    """Read one of torchvision's data sets. One rank on each node fetches or repairs it."""
    kind = DOWNLOADS[name]

    def read() -> Listing:
        splits = [kind(root, train=True), kind(root, train=False)]
        pairs = (zip(np.asarray(s.data), map(int, s.targets), strict=True) for s in splits)
        train, test = map(list, pairs)
        return Listing(train, test, splits[0].classes, "from the test set")

    with contextlib.suppress(Exception):  # missing or cut short; a read-only root needs no lock
        return read()
    if issubclass(kind, datasets.MNIST):
        folder = root / kind.__name__ / "raw"
        archives = [(kind.mirrors[0] + file, md5) for file, md5 in kind.resources]
    else:
        folder, archives = root, [(kind.url, kind.tgz_md5)]
    folder.mkdir(parents=True, exist_ok=True)
    socket.setdefaulttimeout(10)  # torchvision sets none
    progress_bar = sys.stderr if sys.stderr.isatty() else io.StringIO()
    with common.lock(folder, wait=True), contextlib.redirect_stderr(progress_bar):
        with contextlib.suppress(Exception):  # another rank may have had the lock first
            return read()
        for url, md5 in archives:
            try:
                datasets.utils.download_and_extract_archive(url, folder, md5=md5)
            except Exception as error:
                raise UserError(f"cannot fetch {url} ({error}); put it in {folder}") from None
        return read()


def list_folder(root: Path, checkpoint: Record, eval_only: bool) -> Listing:
    if not root.is_dir():
        raise UserError(f"--dataset {root} is neither a folder nor one of {', '.join(DATASETS)}")
    scan.cache_clear()  # in a notebook, the folder may have changed since the last call
    known = checkpoint.get("classes", []) if eval_only else []
    folder, evaluated = find_splits(unwrap(root, known), known)
    classes = known or scan(folder).folders
    if len(classes) < 2:
        raise UserError(f"{folder} needs a folder for each of two or more classes: {classes}")
    files = list_images(folder, classes)
    if not known and (empty := set(classes) - {classes[label] for _, label in files}):
        raise UserError(f"{folder} has classes with no images: {sorted(empty)}")

    if labelled := [split for split in evaluated if scan(split).folders]:
        listing = Listing(files, list_images(labelled[0], classes), classes, f"from {labelled[0]}")
    elif not files or files[0][1] == common.NO_LABEL:
        listing = Listing([], files, classes, f"to label in {folder}")
    else:
        train, test, record = common.hold_out(folder, files, classes, checkpoint, eval_only)
        source = "held out, a tenth of each class" if train else f"to score, of {len(files)}"
        source += "".join(f"; {split} is not used: it has no class folders" for split in evaluated)
        listing = Listing(train, test, classes, source, record)
    if not listing.test:
        raise UserError(f"there are no images to evaluate ({listing.source})")
    common.require_same("numbers of images", (len(listing.train), len(listing.test)))
    return listing


def find_splits(root: Path, classes: list[str]) -> tuple[Path, list[Path]]:
    """Return the folder to train on, and any twins of it to evaluate on: seg_train has seg_test."""
    inside = {name: scan(unwrap(root / name, [])).folders for name in scan(root).folders}
    found = []
    for name in (name for name in inside if "train" in name.lower()):
        twins = [re.sub("train(ing)?", word, name.lower()) for word in EVALUATION]
        evaluated = [other for twin in twins for other in inside if other.lower() == twin]
        others = (other for other in inside if other != name and other not in evaluated)
        alone = not any(images_in(root / other, set()) for other in others)
        if (evaluated and inside[name]) or (alone and (evaluated or inside[name])):
            found.append([unwrap(root / split, classes) for split in (name, *evaluated)])
    if len(found) == 1:
        return found[0][0], found[0][1:]
    split_like = any(inside[name] for name in inside if name.lower() in ("train", *EVALUATION))
    alike = len(inside) > 1 and len(set(map(tuple, inside.values()))) == 1 and any(inside.values())
    alike = alike and not all(scan(root / name).images for name in inside)
    if (found or split_like or alike) and root.name.lower() != "train":
        remedy = "name splits train and val, or move classes into a folder named train"
        raise UserError(f"are {list(inside)[:8]} in {root} splits or classes? To say, {remedy}")
    return root, []


def unwrap(folder: Path, classes: list[str]) -> Path:
    """Go down through folders that hold only one other, as unpacked archives do."""
    names = scan(folder).folders
    if len(names) != 1 or spelling(names[0]) in map(spelling, classes):
        return folder
    inner = folder / names[0]
    leads_back = folder.resolve().is_relative_to(inner.resolve())
    is_wrapped = scan(inner).folders or inner.name in ("images", folder.name)
    return unwrap(inner, classes) if is_wrapped and not leads_back else folder


def list_images(folder: Path, classes: list[str]) -> list[tuple[str, int]]:
    """Return (path, label) pairs. Left alone, ImageFolder numbers each split's classes anew."""
    exact = {name: label for label, name in enumerate(classes)}
    labels = {spelling(name): label for name, label in exact.items()}
    found = {name: exact.get(name, labels.get(spelling(name), -1)) for name in scan(folder).folders}
    unknown = [name for name, label in found.items() if label < 0]
    if len(unknown) == len(found) and (not found or scan(folder).images):
        return [(path, common.NO_LABEL) for path in images_in(folder, set())]
    if unknown:
        raise UserError(f"{folder} has classes that the training set lacks: {unknown}")
    visited = {folder.resolve()}
    return [(path, found[name]) for name in found for path in images_in(folder / name, visited)]


def spelling(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()  # macOS stores accents apart


def images_in(folder: Path, visited: set[Path]) -> list[str]:
    if folder.resolve() in visited:
        raise UserError(f"{folder} leads back to {folder.resolve()}; remove the link")
    visited.add(folder.resolve())
    deeper = [path for name in scan(folder).folders for path in images_in(folder / name, visited)]
    return scan(folder).images + deeper


class Contents(NamedTuple):
    folders: list[str]  # as names
    images: list[str]  # as paths


@functools.cache  # a large folder is slow to scan, and is asked about several times
def scan(folder: Path) -> Contents:
    items = [item for item in os.scandir(folder) if not item.name.startswith(STRAY)]
    images = [item.path for item in items if item.name.lower().endswith(EXTENSIONS)]
    return Contents(sorted(item.name for item in items if item.is_dir()), sorted(images))


def open_image(path: Any, least_size: int) -> Image.Image:
    """Decode to upright 8-bit RGB. A large JPEG is decoded smaller, which is much faster."""
    if not isinstance(path, str):
        return Image.fromarray(np.asarray(path)).convert("RGB")
    try:
        try:
            image = read_pixels(path, least_size)
        except Image.UnidentifiedImageError:
            raise ValueError("it is empty, or in no format that Pillow knows") from None
        except OSError:
            # If a JPEG lacks only its end marker, then what comes before ours changes no pixel.
            endings = [filler * 99 + b"\xff\xd9" for filler in (b"\x00", b"\x55")]
            copies = [io.BytesIO(Path(path).read_bytes() + ending) for ending in endings]
            image, other = (read_pixels(copy, least_size) for copy in copies)
            if image.format not in ("JPEG", "MPO") or image.tobytes() != other.tobytes():
                raise
        with contextlib.suppress(Exception):  # it turns the image before a bad tag can trip it
            ImageOps.exif_transpose(image, in_place=True)
        if image.has_transparency_data:  # as a viewer shows it, not the colour that is hidden
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
    except Exception as error:  # each format's decoder has errors of its own
        raise UserError(f"cannot read {path}: {error}") from None


def read_pixels(file: Any, least_size: int) -> Image.Image:
    image: Any = Image.open(file)
    image.decodermaxblock = 2**20  # fed 64 kB at a time, the JPEG decoder is a tenth slower
    image.draft("RGB", (least_size, least_size))
    deep = image.mode[0] in "IF" or ";16" in str(image.tile)
    image.load()
    if deep:  # Pillow scales 16-bit colour, but it would clip 16-bit grey to white
        levels = np.asarray(image) / (256 if image.mode[0] == "I" else 1)
        if image.mode == "F" or levels.min() < 0 or 0 < levels.max() < 16 or levels.max() >= 256:
            raise ValueError("its levels do not fill 8 or 16 bits; scale the whole set to 8")
        if image.mode[0] == "I":
            return image.convert("I").point(lambda level: level / 256)
    return image


def refuse_unreadable(listing: Listing, size: int) -> None:
    """Name every file that cannot be read, so that one round of repairs is enough."""

    def problem(sample: tuple[Any, int]) -> str:
        try:
            open_image(sample[0], size)
        except UserError as error:
            return f"{error}\n"
        return ""

    with ThreadPool() as pool:
        problems = "".join(pool.map(problem, [*listing.train, *listing.test]))
    if problems:
        raise UserError(problems.strip()) from None


# ---- 4. What you can skip: BatchNorm across ranks ------------------------------------------------


@torch.no_grad()
def starves_batch_norm(model: nn.Module, images: int, size: int) -> bool:
    """Return whether a BatchNorm layer would see too few values to learn from."""
    if images >= 4:
        return False
    values = [math.inf]  # that each layer sees of one image, in one channel

    def count(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        values.append(inputs[0][0, 0].numel())

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, _BatchNorm):
                hooks.enter_context(layer.register_forward_pre_hook(count))
        model.eval()(torch.zeros(1, 3, size, size))
    return images * min(values) < 32


def synchronise_batch_norm(model: nn.Module, device: torch.device) -> nn.Module:
    if device.type == "cuda":
        return nn.SyncBatchNorm.convert_sync_batchnorm(model)
    for layer in model.modules():
        if type(layer) in (nn.BatchNorm1d, nn.BatchNorm2d):
            layer.__class__ = GlooSyncBatchNorm  # the same state, with another forward
    return model


class SumOverRanks(torch.autograd.Function):
    """An all-reduce for autograd: every rank's loss depends on the sum, so gradients sum too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return SumOverRanks.apply(gradient)


class GlooSyncBatchNorm(_BatchNorm):
    """BatchNorm over all ranks' images, for CPUs, which nn.SyncBatchNorm refuses."""

    def _check_input_dim(self, x: Tensor) -> None:
        """Any number of dimensions will do."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        x = x.movedim(1, -1)  # with the channels last, their statistics broadcast
        values = x.flatten(0, -2).double()  # fp32 would lose a small variance beside a large mean
        sums = [torch.ones_like(values).sum(0), values.sum(0), values.square().sum(0)]
        count, total, squares = SumOverRanks.apply(torch.stack(sums))
        mean, variance = (total / count).float(), (squares / count - (total / count) ** 2).float()
        if self.track_running_stats:
            running_mean, running_var, batches_seen = self.buffers()
            batches_seen += 1
            momentum = self.momentum or 1 / int(batches_seen)
            running_mean.lerp_(mean.detach(), momentum)
            running_var.lerp_(variance.detach() * (count / (count - 1)).float(), momentum)
        x = (x - mean) * (variance + self.eps).rsqrt()
        return (x * self.weight + self.bias if self.affine else x).movedim(-1, 1)


# ---- 4. What you can skip: speed-ups for CPUs ----------------------------------------------------


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the system, and each step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc, size = ctypes.CDLL(None), ctypes.c_size_t(2**31)
        libc.mallopt(-4, 0)  # M_MMAP_MAX: take every block from the heap
        libc.mallopt(-1, -1)  # M_TRIM_THRESHOLD: never shrink the heap
        libc.valloc.restype = ctypes.c_void_p
        room = ctypes.c_void_p(libc.valloc(size))  # only addresses: a page costs once it is used
        libc.madvise(room, size, 14)  # MADV_HUGEPAGE: fewer pages to fault in and to look up
        libc.free(room)


def use_winograd(model: nn.Module) -> None:
    """Give the plain 3x3 convolutions a faster forward. Nothing else depends on this."""
    for layer in model.modules():
        if type(layer) is not nn.Conv2d or layer.groups > 1 or layer.bias is not None:
            continue
        keeps_size = layer.stride == layer.padding == layer.dilation == (1, 1)
        if layer.kernel_size == (3, 3) and keeps_size and layer.padding_mode == "zeros":
            layer.__class__ = WinogradConv


class WinogradConv(nn.Conv2d):
    """A 3x3 convolution with as few as a sixth of the products (Lavin and Gray, 2016).

    To convolve is to multiply polynomials, and that takes one product at each of a few points.
    """

    def forward(self, x: Tensor) -> Tensor:
        channels, height, width = x.shape[1:]
        bf16 = torch.is_autocast_enabled("cpu")
        # It pays on small maps with many channels. Evaluation keeps the exact kernel.
        pays = height <= 8 and channels >= 64 if bf16 else height <= min(16, channels // 2)
        if not (pays and height == width and x.requires_grad):
            return super().forward(x)

        def transform(matrix: Tensor, grid: Tensor) -> Tensor:
            """Apply a matrix to the first two axes: to both at once in bf16, else to each."""
            if bf16:
                return (matrix @ grid.flatten(0, 1).flatten(1)).view(-1, 1, *grid.shape[2:])
            rows = (matrix @ grid.flatten(1)).view(len(matrix), len(grid), -1)
            return (matrix @ rows).unflatten(2, grid.shape[2:])

        def channels_last(tensor: Tensor) -> Tensor:  # other layers are slow in any other layout
            return tensor.contiguous(memory_format=torch.channels_last)

        x.register_hook(channels_last)
        pixels, weights, back = wave_matrices(height) if bf16 else winograd_matrices(height)
        filters = transform(weights, self.weight.permute(2, 3, 1, 0))
        products = transform(pixels, x.permute(2, 3, 0, 1)) @ filters
        output = transform(back, products).view(height, width, len(x), -1)
        return channels_last(output.permute(2, 3, 0, 1))


@functools.cache
def wave_matrices(size: int) -> list[Tensor]:
    """Return those matrices for a whole map, with points that bf16 has enough digits for.

    They are Fourier's. A complex product is three real ones, at phases a third of a turn apart.
    """
    period = size + 1  # the map wraps around, with one row and one column of zeros as padding
    points: list[tuple] = []  # a wave, its phase, and its share of the result
    for wave in itertools.product(range(period), repeat=2):
        conjugate = (-wave[0] % period, -wave[1] % period)
        if wave == conjugate:
            points.append((*wave, 0.0, 1.0))
        elif wave < conjugate:
            points += [(*wave, third * math.tau / 3, 8 / 3) for third in range(3)]
    waves, phases, shares = torch.tensor(points).double().split([2, 1, 1], dim=1)

    def sample(positions: Tensor) -> Tensor:
        angles = waves @ torch.cartesian_prod(positions, positions).T * math.tau / period
        return (angles + phases).cos()

    line = torch.arange(size).double()
    back = (sample(-line) * shares / period**2).T
    return [
        matrix.bfloat16() for matrix in (sample(line), sample(1 - torch.arange(3).double()), back)
    ]


@functools.cache
def winograd_matrices(size: int) -> list[Tensor]:
    """Return the matrices that take a line of pixels and of weights to the points, and back."""
    tiles = math.ceil(size / 8)  # longer tiles would lose too many digits
    tile = math.ceil(size / tiles)
    angles = torch.arange(tile + 2).double()[:, None] * math.pi / (tile + 2)

    def powers(terms: int) -> Tensor:
        """Evaluate a polynomial at points spread around a half circle."""
        exponents = torch.arange(terms)
        return angles.sin() ** exponents * angles.cos() ** exponents.flip(0)

    padded = F.pad(torch.eye(size).double(), (1, tiles * tile + 1 - size))
    pixels = (padded.unfold(1, tile + 2, tile) @ powers(tile + 2).inverse()).flatten(1).T
    back = torch.block_diag(*[powers(tile).T] * tiles)[:size]
    return [matrix.float() for matrix in (pixels, powers(3).repeat(tiles, 1), back)]


if __name__ == "__main__":
    common.exit_together(main)
