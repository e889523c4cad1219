"""Mixed-precision classification on images that stream from disk.

    torchrun --nproc_per_node 2 train_amp.py
    torchrun --nproc_per_node 2 train_amp.py --dataset my_photos --pretrained
    torchrun --nproc_per_node 8 train_amp.py --dataset imagenet --model resnet50 --accum 2

torchrun starts this file once for each process, or rank. Every rank works out the same batch, and
its loader's workers decode its share. Ctrl-C saves and stops, and the same command continues.
Read as far as you need:

1. The lesson: main, and train_step with autocast, loss scaling and gradient accumulation.
2. The rest of DDP: evaluate, join_ranks and wrap_in_ddp.
3. What to edit: build_model, the optimizer, training_transforms and the flags.
4. What you can skip: the loader, and reading images.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import io
import math
import multiprocessing
import os
import platform
import re
import signal
import socket
import sys
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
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
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, models
from torchvision.transforms import v2

import common
from common import Flags, Record, UserError, number, one_of

# ---- 1. The lesson -------------------------------------------------------------------------------


def main() -> None:
    args = parse_flags()
    device = join_ranks(args)
    run = common.RunDirectory(args, __file__)  # finds the checkpoint to start from, if there is one
    args = parse_flags(run.stored_flags())  # a flag that is left out takes the stored value
    data = list_data(args, run.checkpoint)
    model, normalisation = start_model(args, data.classes, run)
    statistics = torch.tensor([normalisation["mean"], normalisation["std"]], device=device)
    fill_in_recipe(args, model, len(data.train))  # the flags that were left out
    model = prepare_model(model, device, args)
    optimizer = build_optimizer(model, args)

    # autocast runs most layers in 16 bits. Small gradients would vanish in fp16, so the scaler
    # multiplies the loss by a large number. bf16 has fp32's range, and leaves the scaler off.
    precision = choose_precision(args.amp, device)
    autocast = torch.autocast(device.type, precision, enabled=precision != torch.float32)
    scaler = torch.GradScaler(device.type, enabled=precision == torch.float16)

    steps_per_epoch = len(data.train) // args.batch_size or 1
    last_step = 0 if args.eval_only else args.epochs * steps_per_epoch
    run.start(args, data.facts() | normalisation, last_step, steps_per_epoch)
    if run.result:  # it has finished already
        return

    meter = common.Meter()  # sums each metric here, and over all ranks when asked for means
    predictions = common.Predictions(data.test, data.classes, device)
    vote = common.StopVote()  # from now on, Ctrl-C and SIGTERM only ask for a stop
    state = {"model": model, "optimizer": optimizer, "scaler": scaler, "meter": meter}
    done = run.restore(state)  # all that is in `state` is saved and restored
    run.say(f"{data.summary()}\nprecision: {precision}")
    ddp_model = wrap_in_ddp(model, device, args)
    keys = training_keys(len(data.train), range(done, last_step), args)  # what to load, by step
    train = iter(Loader(data, "train", keys, statistics, args))
    test = Loader(data, "test", evaluation_keys(len(data.test), args), statistics, args)

    # The first iteration trains nothing: it scores --weights, or repeats a stopped evaluation.
    for step in range(done, last_step + 1):
        evaluation_due = step % (args.eval_every * steps_per_epoch) == 0 or step == last_step
        if step == 0 and not args.eval_only:  # random weights are not worth scoring
            evaluation_due = args.weights is not None

        if step > done:
            batch = next(train)  # this rank's share
            lr = set_learning_rate(optimizer, step, steps_per_epoch, args)
            # Randomness is keyed by step, so a resume draws the same and has no generator to save.
            common.seed_torch(args.seed, "dropout", step, dist.get_rank())
            train_step(ddp_model, optimizer, scaler, autocast, batch, meter, args)
            if evaluation_due or (args.print_freq and step % args.print_freq == 0):
                run.report("train", step, meter.means() | {"lr": lr})

        if evaluation_due and (metrics := evaluate(model, test, autocast, predictions, vote, args)):
            run.report("eval", step, metrics)
            run.save(step, state, keep_best=args.keep_best)  # all ranks call it, and rank 0 writes
            if step == last_step:
                return run.finish(predictions)

        # A rank that stopped alone would leave the others waiting for its gradients, so they vote.
        stop = vote.stop_due() or step - done == args.stop_after
        if stop or vote.save_due():  # also every two minutes, in case of a kill with no warning
            run.save(step, state)
        if stop:
            return run.say_stopped(step)


def train_step(
    ddp_model: DistributedDataParallel,
    optimizer: Optimizer,
    scaler: torch.GradScaler,
    autocast: torch.autocast,
    batch: tuple[Tensor, Tensor],
    meter: common.Meter,
    args: Flags,
) -> None:
    """Learn from one batch. This rank's share goes through in --accum parts, to save memory."""
    image_parts, label_parts = (tensor.tensor_split(args.accum) for tensor in batch)
    fp16 = scaler.is_enabled()
    buffers_before = [buffer.clone() for buffer in ddp_model.buffers()] if fp16 else []
    outputs = []
    for part, (images, labels) in enumerate(zip(image_parts, label_parts, strict=True)):
        # Gradients add up on each rank and cross the network once, with the last part.
        # DDP decides this in the forward pass, so no_sync has to cover that too.
        with ddp_model.no_sync() if part < args.accum - 1 else contextlib.nullcontext():
            with autocast:  # the forward pass alone: backward follows the types that it chose
                logits = ddp_model(images).float()
            loss = summed_loss(logits, labels, args)
            # During backward(), DDP averages the gradients: it adds them up over the ranks, and
            # divides by their number. We want that sum divided by the whole batch's size, so we
            # scale the loss. A mean over each part would be wrong whenever the parts are uneven.
            scaler.scale(loss * dist.get_world_size() / args.batch_size).backward()
        outputs.append((logits, labels, loss))

    overflowed = False
    if fp16 or args.clip_grad:
        scaler.unscale_(optimizer)  # back to the true gradients
        norm = nn.utils.clip_grad_norm_(ddp_model.parameters(), args.clip_grad or math.inf)
        # One rank's overflow has reached all ranks in the averaged gradients, so all skip together.
        # scaler.step would skip too, but not tell us. This is the step's only wait for a GPU.
        overflowed = fp16 and not norm.isfinite()
    if overflowed:
        if scaler.get_scale() < 2**-8:
            raise UserError("the loss is NaN or infinite at any scale; lower --lr, or use bf16")
        for buffer, before in zip(ddp_model.buffers(), buffers_before, strict=True):
            buffer.copy_(before)  # BatchNorm's running statistics may have overflowed too
    else:
        optimizer.step()  # the same step on every rank, so the weights stay the same
        for logits, labels, loss in outputs:
            meter.add(len(labels), loss=loss, **common.classification_sums(logits, labels))
    scaler.update()  # halves the scale after an overflow, and doubles it after 2,000 good steps
    optimizer.zero_grad()


# ---- 2. The rest of DDP --------------------------------------------------------------------------


@torch.no_grad()
def evaluate(
    model: nn.Module,
    test: Loader,
    autocast: torch.autocast,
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
    for (_, rows), (images, labels) in zip(test.keys, test, strict=True):
        if vote.stop_due():
            return None
        if len(labels):
            with autocast:
                logits = model(images).float()
            predictions.add(torch.tensor(rows), logits, labels)
            loss = F.cross_entropy(logits, labels, reduction="sum")
            meter.add(len(labels), loss=loss, **common.classification_sums(logits, labels))
    set_training(model, args)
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


def wrap_in_ddp(model: nn.Module, device: torch.device, args: Flags) -> Any:
    """DDP copies rank 0's weights to all ranks now, and averages gradients in each backward()."""
    keep_freed_memory()  # a speed-up for CPUs
    ddp_model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    # DDP sends gradients in buckets, and repacks those after its first backward pass. That changes
    # how sums round, so get it over with here, or a resumed run would not give the same bits.
    example = torch.zeros(1, 3, args.image_size, args.image_size, device=device)
    ddp_model.eval()(example).sum().backward()
    ddp_model.zero_grad()
    set_training(ddp_model, args)
    return torch.compile(ddp_model) if args.compile else ddp_model


def choose_precision(name: str, device: torch.device) -> torch.dtype:
    """Resolve `auto`. A type that the hardware only emulates is far slower than fp32."""
    if name == "auto" and device.type == "cpu":
        name = "bf16" if torch.cpu._is_avx512_bf16_supported() else "off"
    elif name == "auto":
        generation = torch.cuda.get_device_capability(device)[0]
        name = "bf16" if generation >= 8 else "fp16" if generation == 7 else "off"
    return PRECISIONS[common.broadcast(name)]  # nodes may differ


# ---- 3. What to edit -----------------------------------------------------------------------------


def build_model(args: Flags, classes: int, small_stem: bool) -> nn.Module:
    """Return any module that maps (batch, 3, size, size) images to (batch, classes) logits."""
    model = models.get_model(args.model, num_classes=classes)
    if small_stem and isinstance(model, models.ResNet):  # the stock stem shrinks images fourfold
        model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
    return model


def is_built_in(model: nn.Module) -> bool:
    return type(model).__module__.startswith("torchvision.")


def start_model(
    args: Flags, classes: list[str], run: common.RunDirectory
) -> tuple[nn.Module, Record]:
    """Return the model, with any weights to start from, and the mean and std of its input."""
    if args.pretrained and not run.checkpoint:  # one download, and no shared file system needed
        run.checkpoint = common.broadcast(pretrained_weights(args.model) if run.is_writer else None)
    weights = run.checkpoint.get("model", {})
    stems = [w for key, w in weights.items() if key.endswith("conv1.weight") and w.shape[1] == 3]
    small_stem = stems[0].shape[-1] == 3 if stems else args.image_size <= SMALL
    common.seed_torch(args.seed, "weights")
    model = build_model(args, len(classes), small_stem)
    run.load_weights(model, classes)

    if args.freeze_backbone:
        model.requires_grad_(False)
        head_of(model).requires_grad_(True)
    if args.freeze_bn:
        for layer in batch_norms(model):
            layer.requires_grad_(False)
    if is_built_in(model):  # batches come with their channels last in memory, which is faster
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    else:  # but that would break a view() in a model of your own
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    try:
        with torch.no_grad():
            model.eval()(torch.zeros(1, 3, args.image_size, args.image_size))
    except (RuntimeError, AssertionError) as error:
        problem = f"--model {args.model} does not take --image_size {args.image_size}"
        raise UserError(f"{problem}: {error}") from None
    normalisation = {key: run.checkpoint.get(key, IMAGENET[key]) for key in ("mean", "std")}
    return model, normalisation


def prepare_model(model: nn.Module, device: torch.device, args: Flags) -> nn.Module:
    """Move the model to the device, and synchronise BatchNorm if asked to, or if it needs it."""
    ranks, part = dist.get_world_size(), args.batch_size // args.accum
    learns = not (args.freeze_bn or args.eval_only)
    starved = learns and starves_batch_norm(model, part // ranks, args.image_size)
    hopeless = device.type == "cpu" or starves_batch_norm(model, part, args.image_size)
    if starved and hopeless and ranks * args.accum > 1:
        remedy = f"raise --batch_size to {4 * ranks * args.accum}, or use fewer ranks or parts"
        raise UserError(f"BatchNorm cannot learn from {part // ranks} image(s) at a time: {remedy}")
    if args.sync_bn and device.type == "cpu":
        raise UserError("--sync_bn needs GPUs; on CPUs, leave it out or use --freeze_bn")
    if args.sync_bn or (starved and ranks > 1):
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    return model.to(device)


def head_of(model: nn.Module) -> nn.Module:
    return [layer for layer in model.modules() if list(layer.parameters(recurse=False))][-1]


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]


def set_training(model: nn.Module, args: Flags) -> None:
    model.train()
    for layer in batch_norms(model):
        layer.train(not args.freeze_bn)


def build_optimizer(model: nn.Module, args: Flags) -> Optimizer:
    options = {"lr": args.lr, "weight_decay": args.wd}
    if args.optimizer == "SGD":
        options["momentum"] = 0.9
    if args.optimizer in ("SGD", "Adam", "AdamW"):
        options["fused"] = True
    head = set(head_of(model).parameters())
    groups = [
        {"params": [weight for weight in model.parameters() if weight not in head]},
        {"params": head_of(model).parameters()},
    ]
    return getattr(torch.optim, args.optimizer)(groups, **options)


def set_learning_rate(optimizer: Optimizer, step: int, steps_per_epoch: int, args: Flags) -> float:
    epoch = (step - 1) / steps_per_epoch
    warmup = min(1, step / max(1, args.warmup_epochs * steps_per_epoch))
    milestones = common.fit_milestones(args.lr_decay_milestones, args.epochs, [15, 25], 30)
    decay = {
        "cosine": (1 + math.cos(math.pi * epoch / args.epochs)) / 2,
        "multistep": 0.1 ** sum(epoch >= milestone for milestone in milestones),
        "constant": 1.0,
    }[args.scheduler]
    for group, lr in zip(optimizer.param_groups, (args.lr, args.head_lr or args.lr), strict=False):
        group["lr"] = lr * warmup * decay
    return args.lr * warmup * decay


def summed_loss(logits: Tensor, labels: Tensor, args: Flags) -> Tensor:
    classes, smoothing = logits.shape[1], args.label_smoothing
    is_label = labels[:, None] == torch.arange(classes, device=labels.device)
    targets = is_label * (1 - smoothing) + smoothing / classes
    ce = F.cross_entropy(logits, targets, reduction="sum")
    bce = args.bce_weight * F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
    return {"ce": ce, "bce": bce, "ce+bce": ce + bce}[args.loss]


SMALL = 64  # up to this --image_size, images are shifted; above it, they are cropped as photos


def training_transforms(args: Flags) -> v2.Compose:
    """Return what happens to each training image. It takes and gives uint8 (3, height, width)."""
    size = args.image_size
    if size <= SMALL:  # it arrives as a square of this size
        transforms = [v2.RandomCrop(size, padding=size // 8, padding_mode="reflect")]
    else:
        transforms = [RandomResizedCrop(size, scale=(0.25, 1))]
    if not args.no_flip:
        transforms.append(v2.RandomHorizontalFlip())
    return v2.Compose(transforms)


OPTIMIZERS = "SGD AdamW Adam RMSprop Adagrad Adadelta Adafactor Adamax NAdam RAdam ASGD".split()
PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "off": torch.float32}


def parse_flags(stored: Iterable[str] = ()) -> Flags:
    free = "data_root workers device compile print_freq eval_every keep_best"  # on a resume
    parser = common.FlagParser(__doc__, named_after="dataset model log_tag", free=free)
    parser.from_weights, parser.to_score = {"model", "image_size"}, {"dataset", "amp"}
    parser.not_from_resume = {"freeze_bn", "freeze_backbone", "sync_bn"}  # or none could be undone
    parser.to_save_memory = "raise --accum, or lower --batch_size, --image_size or --workers"
    count, amount = number(int, 1), number(float, 0)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = min(12, (cores or 1) // int(os.getenv("LOCAL_WORLD_SIZE", "1")))

    add = parser.add_argument_group("data").add_argument
    known = f"{', '.join(DATASETS)} or a folder (%(default)s)"
    add("--dataset", type=common.name_or_path(*DATASETS), default="stripes", help=known)
    add("--data_root", type=common.full_path, default="data", help="for downloads (%(default)s)")
    add("--image_size", type=number(int, 8, 4096), help="in pixels (224; CIFAR, 32; stripes, 16)")
    add("--no_flip", action="store_true", help="never mirror images: for text, digits or arrows")
    add("--workers", type=number(int, 0, 256), default=workers, help="a rank (here, %(default)s)")

    add = parser.add_argument_group("model").add_argument
    add("--device", **one_of(["auto", "cpu", "cuda"]), default="auto", help="(%(default)s)")
    add("--model", type=str.lower, default="resnet18", help="from torchvision (%(default)s)")
    add("--pretrained", action="store_true", help="start from torchvision's ImageNet weights")
    add("--freeze_bn", action="store_true", help="keep BatchNorm layers as they start")
    add("--freeze_backbone", action="store_true", help="train the last layer alone, which is fast")
    add("--sync_bn", action="store_true", help="BatchNorm over all ranks' images (GPUs only)")
    add("--compile", action="store_true", help="use torch.compile")

    add = parser.add_argument_group("training").add_argument
    add("--amp", **one_of(["auto", *PRECISIONS]), default="auto", help="precision (%(default)s)")
    add("--epochs", type=count, help="passes over the data (30; fine-tuning, 5; stripes, 4)")
    add("--batch_size", type=count, help="across ranks and --accum (64; fine-tuning, 32)")
    add("--accum", type=count, default=1, help="parts to split a batch into (%(default)s)")
    add("--optimizer", **one_of(OPTIMIZERS), help="(SGD; to fine-tune, or your own, AdamW)")
    add("--lr", type=amount, help="learning rate (SGD, 0.02; else 0.001; fine-tuning, a tenth)")
    add("--head_lr", type=amount, help="the last layer's (--lr; fine-tuning, 0.005 or more)")
    add("--wd", type=amount, default=1e-4, help="weight decay (%(default)s)")
    add("--clip_grad", type=amount, default=0.0, help="largest gradient norm (0: no limit)")
    schedules = one_of(["cosine", "multistep", "constant"])
    add("--scheduler", **schedules, default="cosine", help="(%(default)s)")
    add("--warmup_epochs", type=amount, default=1.0, help="of a rising rate (%(default)s)")
    add("--lr_decay_milestones", type=common.milestones, help="in epochs (50%%, 83%%)")
    add("--loss", **one_of(["ce", "bce", "ce+bce"]), default="ce", help="(%(default)s)")
    add("--bce_weight", type=amount, default=1.0, help="of bce in the loss (%(default)s)")
    add("--label_smoothing", type=number(float, 0, 1), default=0.0, help="(%(default)s)")

    add = parser.add_argument_group("reports").add_argument
    add("--print_freq", "-p", type=number(int, 0), default=20, help="in steps (%(default)s)")
    add("--eval_every", type=count, default=1, help="in epochs (%(default)s)")
    add("--keep_best", type=number(int, 0), default=0, help="checkpoints to keep (%(default)s)")

    args = parser.parse(stored, classifier=True)
    if args.eval_only and not (args.weights or args.resume or args.pretrained):
        parser.error("--eval_only needs --weights, --resume or --pretrained")
    if args.model not in models.list_models(models):
        parser.error(f"--model {args.model} is not one of torchvision's classifiers")
    if args.model in ("googlenet", "inception_v3"):
        parser.error(f"--model {args.model} has auxiliary heads, which this loss does not train")
    if args.freeze_backbone and not (args.weights or args.resume or args.pretrained):
        parser.error("--freeze_backbone needs --weights, --resume or --pretrained")
    args.freeze_bn |= args.freeze_backbone
    sizes = {"stripes": 16, "cifar10": 32, "cifar100": 32}
    photo_size = default_weights(args.model).transforms().crop_size[0] if args.pretrained else 224
    args.image_size = args.image_size or sizes.get(args.dataset, photo_size)
    return args


def fill_in_recipe(args: Flags, model: nn.Module, examples: int) -> None:
    """Give the flags that were left out the defaults that suit the model and the data."""
    fine_tuning = args.pretrained or args.weights
    adaptive = not is_built_in(model) or (fine_tuning and args.lr is None)
    args.optimizer = args.optimizer or ("AdamW" if adaptive else "SGD")
    if args.lr is None:
        args.lr = 0.02 if args.optimizer == "SGD" else 0.001
        if fine_tuning:  # small steps keep what the backbone knows, while a new head must catch up
            args.lr, args.head_lr = args.lr / 10, args.head_lr or max(args.lr, 0.005)
    if args.eval_only:
        args.batch_size = args.batch_size or (256 if args.image_size <= SMALL else 64)
        return
    args.batch_size = args.batch_size or (32 if fine_tuning else 64)
    args.batch_size = min(args.batch_size, examples)
    least = dist.get_world_size() * args.accum * (1 if args.freeze_bn else 2)  # BatchNorm needs 2
    if args.batch_size < least:
        raise UserError(f"a batch of {args.batch_size} is too small: --batch_size must be {least}+")
    if fine_tuning:  # a small set needs more passes
        args.epochs = args.epochs or max(5, math.ceil(30 / (examples // args.batch_size)))
    args.epochs = args.epochs or (4 if args.dataset == "stripes" else 30)


# ---- 4. What you can skip: the loader ------------------------------------------------------------

DOWNLOADS = {"cifar10": datasets.CIFAR10, "cifar100": datasets.CIFAR100}
DATASETS = ("stripes", *DOWNLOADS)
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def list_data(args: Flags, checkpoint: Record) -> Listing:
    if args.dataset == "stripes":
        classes = ["vertical", "horizontal", "diagonal", "checked"]
        return Listing(draw_stripes(640, "train"), draw_stripes(160, "test"), classes, "built in")
    if args.dataset in DOWNLOADS:
        return download(args.dataset, args.data_root)
    return list_folder(Path(args.dataset), checkpoint, args.eval_only)


def evaluation_keys(count: int, args: Flags) -> list[tuple[None, list[int]]]:
    batches = torch.arange(count).split(max(1, args.batch_size // args.accum))
    return [(None, common.share(batch).tolist()) for batch in batches]


def training_keys(count: int, steps: range, args: Flags) -> Iterator[tuple[int, list[int]]]:
    """Yield the epoch and this rank's indices. A resume skips ahead with no decoding."""
    for step in steps:
        epoch, position = divmod(step, count // args.batch_size)
        if position == 0 or step == steps.start:
            order = torch.from_numpy(common.generator(args.seed, "order", epoch).permutation(count))
        yield epoch, common.share(order[position * args.batch_size :][: args.batch_size]).tolist()


class Loader:
    """Yields normalised batches. They cross to the device as uint8, a quarter of the bytes."""

    def __init__(
        self, data: Listing, split: str, keys: Iterable, statistics: Tensor, args: Flags
    ) -> None:
        self.data, self.keys, self.size = data, keys, args.image_size
        self.trained = data.record.get("trained") if split == "train" else None
        # Whole images of the statistics vectorise, where three channels side by side would not.
        planes = 255 * statistics.view(2, 3, 1, 1).expand(2, 3, self.size, self.size)
        self.mean, self.std = planes.contiguous(memory_format=torch.channels_last)
        # Python 3.14's default is a fork server, which dies of SIGTERM, and the workers with it.
        fork = args.workers and multiprocessing.get_start_method() == "forkserver"
        self.loader = DataLoader(
            Batches(getattr(data, split), args),
            sampler=keys,
            batch_size=None,  # a key names a whole batch, which may be empty in evaluation
            num_workers=args.workers,  # each keeps two batches ready
            persistent_workers=args.workers > 0,
            pin_memory=statistics.is_cuda,
            worker_init_fn=ignore_stop_signals,
            collate_fn=hand_over if args.workers else None,
            multiprocessing_context="fork" if fork else None,
        )

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        try:
            for batch in self.loader:
                *parts, indices = map(torch.as_tensor, batch)
                if self.trained:
                    self.trained.add(indices)
                images, labels = (part.to(self.mean.device, non_blocking=True) for part in parts)
                yield images.float().sub_(self.mean).div_(self.std), labels
        except UserError:
            refuse_unreadable(self.data, self.size)
            raise


def hand_over(batch: Sequence[Tensor]) -> list[Any]:
    """Tensors reach the rank through shared memory. Small ones are quicker as piped arrays."""
    try:
        return [part.share_memory_() if part.nbytes > 2**17 else part.numpy() for part in batch]
    except RuntimeError:  # Docker gives little shared memory
        return [part.numpy() for part in batch]


def ignore_stop_signals(worker_id: int) -> None:
    """torchrun signals the workers too. They must live until their rank has saved."""
    for stop_signal in common.STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)


class RandomResizedCrop(v2.RandomResizedCrop):
    """torchvision's, but it draws all its numbers at once, and resizes faster."""

    def make_params(self, flat_inputs: list[Tensor]) -> Record:
        rows, columns = flat_inputs[0].shape[1:]
        (smallest, largest), (narrowest, widest) = self.scale, self.ratio
        for size, shape, down, across in torch.rand(10, 4).tolist():
            area = rows * columns * (smallest + size * (largest - smallest))
            ratio = narrowest * (widest / narrowest) ** shape
            height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < height <= rows and 0 < width <= columns:
                top, left = int(down * (rows - height + 1)), int(across * (columns - width + 1))
                return {"top": top, "left": left, "height": height, "width": width}
        return super().make_params(flat_inputs)

    def transform(self, image: Tensor, params: Record) -> Tensor:
        corner = image[:, params["top"] :, params["left"] :]
        return resize(corner[:, : params["height"], : params["width"]], *self.size)


def as_tensor(image: Image.Image) -> Tensor:
    """Like pil_to_tensor, with one copy of the pixels and not two."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that bytes are read-only: nothing else holds these
        pixels = torch.frombuffer(image.tobytes(), dtype=torch.uint8)
    return pixels.view(image.height, image.width, 3).permute(2, 0, 1)


def resize(image: Tensor, height: int, width: int) -> Tensor:
    """On uint8, torch is fastest with the channels last, and with the height first."""
    batch = image[None].contiguous(memory_format=torch.channels_last)
    for size in [(height, image.shape[2]), (height, width)]:
        batch = F.interpolate(batch, size, mode="bilinear", antialias=True)
    return batch[0]


class Batches(Dataset):
    """Maps (epoch, indices) to uint8 images, labels and indices. Epoch None is evaluation."""

    def __init__(self, samples: Samples, args: Flags) -> None:
        self.samples, self.size, self.seed = samples, args.image_size, args.seed
        self.augment = training_transforms(args)

    def __getitem__(self, key: tuple[int | None, list[int]]) -> tuple[Tensor, Tensor, Tensor]:
        epoch, indices = key
        shape = (len(indices), 3, self.size, self.size)
        images = torch.empty(shape, dtype=torch.uint8, memory_format=torch.channels_last)
        labels = torch.empty(len(indices), dtype=torch.long)
        # Keyed by sample: it does not matter which rank or worker gets here, or when.
        seeds = common.generator(self.seed, "augment", epoch or 0).integers(2**62, size=2).tolist()
        # Decoding empties the CPU's caches, so it pays to decode several images, then augment them.
        for start in range(0, len(indices), 32):
            decoded = []
            for index in indices[start : start + 32]:
                torch.default_generator.manual_seed(seeds[0] + index)  # for a Dataset that draws
                decoded.append(self.decode(*self.samples[index], training=epoch is not None))
            for row, (pixels, label) in enumerate(decoded, start):
                torch.default_generator.manual_seed(seeds[1] + indices[row])
                images[row] = pixels if epoch is None else self.augment(pixels)
                labels[row] = label
        return images, labels, torch.tensor(indices, dtype=torch.long)

    def decode(self, source: Any, label: int, training: bool) -> tuple[Tensor, int]:
        if self.size <= SMALL:
            return self.centre(source, 1.0), label
        if not training:
            return self.centre(source, 0.875), label
        least = self.size * 3 // 2  # detail to spare for a crop
        image = open_image(source, least)
        if (factor := min(image.size) // least) > 1:  # only a JPEG is decoded smaller
            image = image.reduce(factor)
        return as_tensor(image), label

    def centre(self, source: Any, fraction: float) -> Tensor:
        """Return the central square with this fraction of the shorter side, at the model's size."""
        image = open_image(source, math.ceil(self.size / fraction))
        side = math.ceil(min(image.size) * fraction)
        left, top = (image.width - side) // 2, (image.height - side) // 2
        pixels = as_tensor(image.crop((left, top, left + side, top + side)))
        return pixels if side == self.size else resize(pixels, self.size, self.size)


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


def draw_stripes(count: int, split: str) -> list[tuple[np.ndarray, int]]:
    """Draw the built-in set: four noisy patterns, of any colour, spacing and phase."""
    rng = common.generator(0, f"stripes {split}")
    y, x = np.mgrid[:16, :16, :1][:2]
    samples = []
    for label in np.arange(count) % 4:
        across, down, slant = (
            np.sin(rng.uniform(0.7, 1.4) * position + rng.uniform(0, 2 * np.pi))
            for position in (x, y, (x + rng.choice([-1, 1]) * y) * 0.7)
        )
        pattern = (across, down, slant, across * down)[label]
        pixels = 128 + pattern * rng.uniform(30, 100, 3) + rng.normal(0, 20, (16, 16, 3))
        samples.append((pixels.clip(0, 255).astype(np.uint8), int(label)))
    return samples


def default_weights(name: str) -> Any:
    return models.get_model_weights(name)["DEFAULT"]


def pretrained_weights(name: str) -> Record:
    weights = default_weights(name)
    socket.setdefaulttimeout(10)  # torchvision sets none
    try:
        state = models.get_model(name, weights=weights, progress=sys.stderr.isatty()).state_dict()
    except Exception as error:
        folder = Path(torch.hub.get_dir(), "checkpoints")
        raise UserError(f"cannot fetch {weights.url} ({error}); put it in {folder}") from None
    return {"model": state, "mean": weights.transforms().mean, "std": weights.transforms().std}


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


if __name__ == "__main__":
    common.exit_together(main)
