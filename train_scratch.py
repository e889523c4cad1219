"""Classification from scratch: a whole DDP training loop, with the data set on the device.

    torchrun --nproc_per_node 2 train_scratch.py
    torchrun --nproc_per_node 2 train_scratch.py --dataset cifar10
    torchrun --nproc_per_node 2 train_scratch.py --dataset cifar100 --model wrn40_2

Small images fit in memory, so there is no DataLoader. Every rank holds them all, works out the
same batch, and takes its share. The loop is at the end of main; to train a model of your own,
edit build_model. The default net and its recipe grow out of Keller Jordan's airbench.
"""

import argparse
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
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from filelock import FileLock
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torchvision import datasets, models

import common
from common import UserError

# ---- Flags ---------------------------------------------------------------------------------------

DOWNLOADS = {
    "cifar10": datasets.CIFAR10,
    "cifar100": datasets.CIFAR100,
    "mnist": datasets.MNIST,
    "fashion_mnist": datasets.FashionMNIST,
}
DATASETS = ("shapes", *DOWNLOADS)
LEARNING_RATES = {"muon": 0.14, "sgd": 0.1, "adamw": 0.002}
RECIPES: dict[str, tuple[Any, Any]] = {  # a flag's default for fastnet, and for other models
    "epochs": (12, 200),
    "batch_size": (500, 256),
    "optimizer": ("muon", "sgd"),
    "wd": (0.0, 5e-5),
    "scheduler": ("linear", "multistep"),
    "label_smoothing": (0.3, 0.0),
    "shift": (2, 4),
    "start_scale": (0.75, 1.0),
}


class Parser(argparse.ArgumentParser):
    def convert_arg_line_to_args(self, line: str) -> list[str]:
        """Split a line of an @FILE. Quotes group, # starts a comment, a backslash is just text."""
        quoted = r""""([^"]*)"|'([^']*)'"""
        words = re.finditer(rf"#.*|(?:{quoted}|\S)+", line.lstrip("\ufeff"))
        return [re.sub(quoted, r"\1\2", word[0]) for word in words if word[0][0] != "#"]

    def parse(self) -> argparse.Namespace:
        try:
            return self.parse_args()
        except UnicodeError:
            self.error("a flag file is not UTF-8 text; save it as UTF-8")

    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def number(kind: type, low: float, high: float = 2**63) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if low <= kind(text) <= high:
                return kind(text)
        limit = f"from {low} to {high}" if high < 2**63 else f"of at least {low}"
        raise argparse.ArgumentTypeError(f"expected {kind.__name__} {limit}, not {text!r}")

    return parse


def one_of(names: list[str]) -> dict[str, Any]:
    """Return the options for a flag that takes one of these names, in any letter case."""
    spelling = {name.lower(): name for name in names}
    return {"type": lambda text: spelling.get(text.lower(), text), "choices": names}


def dataset_name(text: str) -> str:
    """Return a known name, or else an absolute path, so that args.txt works from anywhere."""
    if text in DATASETS or (text.lower() in DATASETS and not os.path.exists(text)):
        return text.lower()
    return os.path.abspath(os.path.expanduser(text))


def add_run_flags(parser: Parser) -> None:
    add = parser.add_argument_group("run").add_argument
    add("--out", help="run directory (the unfinished one with these settings, or a new one)")
    add("--seed", type=number(int, 0), default=0, help="for all randomness (%(default)s)")
    add("--device", **one_of(["auto", "cpu", "cuda"]), default="auto", help="(%(default)s)")
    add("--stop_after", type=number(int, 1), help="save and exit after this many more steps")
    add("--deterministic", action="store_true", help="use deterministic kernels on GPUs too")
    add("--tensorboard", action="store_true", help="also write TensorBoard event files")


def add_classifier_flags(parser: Parser) -> None:
    add = parser.add_argument_group("starting point").add_argument
    add("--resume", type=full_path, help="go on from all the state in another run's checkpoint")
    add("--weights", type=full_path, help="start from a checkpoint's weights, or a state dict")
    add("--eval_only", action="store_true", help="evaluate --weights or --resume, then stop")
    add = parser.add_argument_group("reports").add_argument
    add("--print_freq", "-p", type=number(int, 0), default=20, help="in steps (%(default)s)")
    add("--log_tag", help="text for the name of a new run directory")


def full_path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def milestones(text: str) -> list[float]:
    return [number(int, 1)(epoch) for epoch in text.split(",")]


def parse_flags() -> argparse.Namespace:
    summary = f"{__doc__.splitlines()[0]} @FILE reads flags from a file."
    parser = Parser(description=summary, fromfile_prefix_chars="@", allow_abbrev=False)
    count, amount = number(int, 1), number(float, 0)

    add = parser.add_argument_group("data").add_argument
    known = f"{', '.join(DATASETS)} or a folder (%(default)s)"
    add("--dataset", type=dataset_name, default="shapes", help=known)
    add("--data_root", type=full_path, default="data", help="for downloads (%(default)s)")
    add("--image_size", type=number(int, 16, 512), help="in pixels (32; MNISTs, 28; shapes, 24)")
    add("--no_flip", action="store_true", help="never mirror images (always so for mnist)")

    add = parser.add_argument_group("model").add_argument
    add("--model", type=str.lower, default="fastnet", help="or wrn40_2, resnet18... (%(default)s)")
    add("--width", type=number(int, 16, 4096), help="fastnet's last channels (288; shapes, 72)")
    add("--sync_bn", action="store_true", help="BatchNorm over all ranks' images")
    add("--compile", action="store_true", help="use torch.compile")

    add = parser.add_argument_group("training", "Defaults are (fastnet's; others').").add_argument
    shown = {name: f"({fast}; {classic})" for name, (fast, classic) in RECIPES.items()}
    add("--epochs", type=count, help=f"{shown['epochs']}, or enough for 100 steps")
    add("--batch_size", type=count, help=f"across ranks {shown['batch_size']}")
    add("--optimizer", **one_of(list(LEARNING_RATES)), help=shown["optimizer"])
    add("--lr", type=amount, help=f"learning rate ({common.describe(LEARNING_RATES)})")
    add("--wd", type=amount, help=f"weight decay {shown['wd']}")
    add("--scheduler", **one_of(["linear", "multistep", "cosine"]), help=shown["scheduler"])
    add("--lr_decay_milestones", type=milestones, default="120,150,180", help="(%(default)s)")
    add("--label_smoothing", type=number(float, 0, 1), help=shown["label_smoothing"])
    add("--shift", type=number(int, 0, 15), help=f"move images, in pixels {shown['shift']}")
    add("--start_scale", type=number(float, 0.1, 1), help=f"of image size {shown['start_scale']}")
    add("--eval_every", type=count, help="in epochs (a third of --epochs; 1)")
    add("--tta", action="store_true", help="also report accuracy averaged with the mirror image")
    add("--keep_every", type=count, help="keep a checkpoint every so many epochs")
    add_classifier_flags(parser)
    add_run_flags(parser)

    args = parser.parse()
    if args.eval_only and not (args.weights or args.resume):
        parser.error("--eval_only needs --weights or --resume")
    args.no_flip |= args.dataset == "mnist"
    sizes = {"shapes": 24, "mnist": 28, "fashion_mnist": 28}
    args.image_size = args.image_size or sizes.get(args.dataset, 32)
    if args.model == "fastnet":
        args.width = args.width or (72 if args.dataset == "shapes" else 288)
    elif args.width:
        parser.error(f"--width is for fastnet, not {args.model}")
    return args


def fill_in_recipe(args: argparse.Namespace, examples: int) -> None:
    """Give the flags that were left out the defaults that suit the model and the data."""
    epochs_given = args.epochs is not None
    for name, (fast, classic) in RECIPES.items():
        if getattr(args, name) is None:
            setattr(args, name, fast if args.model == "fastnet" else classic)
    if args.lr is None:
        args.lr = LEARNING_RATES[args.optimizer]
    args.batch_size = min(args.batch_size, examples)
    if not epochs_given:  # a small set needs more passes
        args.epochs = max(args.epochs, math.ceil(100 / (examples // args.batch_size)))
    if args.eval_every is None:  # on so short a run, evaluating each epoch would add a tenth
        args.eval_every = math.ceil(args.epochs / 3) if args.model == "fastnet" else 1
    least = 2 * dist.get_world_size()  # BatchNorm needs two images on each rank
    if args.batch_size < least and not args.eval_only:
        raise UserError(f"a batch of {args.batch_size} is too small: --batch_size must be {least}+")


# ---- Data ----------------------------------------------------------------------------------------

EXTENSIONS = (*datasets.folder.IMG_EXTENSIONS, ".jfif", ".gif", ".avif", ".heic")
MOST_BYTES = 8e9  # of pixels, on every rank


class Split(NamedTuple):
    images: Tensor  # uint8, of shape (count, size, size, 3)
    labels: Tensor


def list_archives(kind: Any, root: Path) -> tuple[Path, list[tuple[str, str]]]:
    """Return the folder that a data set's archives go in, and each one's URL and checksum."""
    if issubclass(kind, datasets.MNIST):
        archives = [(kind.mirrors[0] + file, md5) for file, md5 in kind.resources]
        return root / kind.__name__ / "raw", archives
    return root, [(kind.url, kind.tgz_md5)]


def download(name: str, root: Path) -> list[Any]:
    """Return torchvision's training and test sets. One rank a node fetches or repairs them."""
    kind = DOWNLOADS[name]
    with contextlib.suppress(Exception):  # missing or cut short; a read-only root needs no lock
        return [kind(root, train=True), kind(root, train=False)]
    folder, archives = list_archives(kind, root)
    folder.mkdir(parents=True, exist_ok=True)
    socket.setdefaulttimeout(10)  # torchvision sets none
    progress_bar = sys.stderr if sys.stderr.isatty() else io.StringIO()
    with FileLock(folder / ".lock"), contextlib.redirect_stderr(progress_bar):
        with contextlib.suppress(Exception):  # another rank may have had the lock first
            return [kind(root, train=True), kind(root, train=False)]
        for url, md5 in archives:
            try:
                datasets.utils.download_and_extract_archive(url, folder, md5=md5)
            except Exception as error:
                raise UserError(f"cannot fetch {url} ({error}); put it in {folder}") from None
        return [kind(root, train=True), kind(root, train=False)]


def is_stray(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def subfolders(folder: Path) -> list[str]:
    return sorted(
        item.name for item in os.scandir(folder) if item.is_dir() and not is_stray(item.name)
    )


def list_images(folder: Path, classes: list[str]) -> list[tuple[str, int]]:
    """Return (path, label) pairs. Left alone, ImageFolder numbers each split's classes anew."""

    def is_image(path: str) -> bool:
        parts = path.removeprefix(str(folder)).split(os.sep)
        return path.lower().endswith(EXTENSIONS) and not any(map(is_stray, parts))

    if unknown := sorted(set(subfolders(folder)) - set(classes)):
        raise UserError(f"{folder} has classes that the training set lacks: {unknown}")
    labels = {name: label for label, name in enumerate(classes)}
    return datasets.folder.make_dataset(folder, labels, is_valid_file=is_image, allow_empty=True)


def list_splits(root: Path) -> tuple[list[Any], list[Any], list[str], str]:
    """Return the training files, the evaluation files, the classes, and what is evaluated."""
    if not root.is_dir():
        raise UserError(f"--dataset {root} is neither a folder nor one of {', '.join(DATASETS)}")
    nested = [root / name for name in subfolders(root) if subfolders(root / name)]
    splits = {path.name.lower(): path for path in nested}
    if len(splits) < len(nested):
        raise UserError(f"{root} has folders whose names differ only in letter case")
    evaluated = [splits[name] for name in ("val", "valid", "validation", "test") if name in splits]
    if "train" not in splits and (evaluated or "training" in splits):
        raise UserError(f"{root} seems to be split, but has no train/ with a folder per class")

    train_root = splits.get("train", root)
    classes = subfolders(train_root)
    if len(classes) < 2:
        raise UserError(f"{train_root} needs a folder for each of two or more classes: {classes}")
    train = list_images(train_root, classes)
    if empty := set(classes) - {classes[label] for _, label in train}:
        raise UserError(f"{train_root} has classes with no images: {sorted(empty)}")
    if evaluated:
        test, source = list_images(evaluated[0], classes), f"from {evaluated[0]}"
    else:
        train, test, source = *hold_out(train), "held out, a tenth of each class"
    if not test:
        raise UserError(f"there are no images to evaluate ({source})")
    common.require_same("numbers of images", (len(train), len(test)))
    return train, test, classes, source


def hold_out(files: list[tuple[str, int]]) -> tuple[list[Any], list[Any]]:
    """Set aside a tenth of each class, the same for every --seed so that runs compare."""
    train, test = [], []
    for label, group in itertools.groupby(files, key=lambda file: file[1]):
        members = list(group)
        common.generator(0, "hold out", label).shuffle(members)
        count = min(math.ceil(len(members) / 10), len(members) - 1)
        test += members[:count]
        train += members[count:]
    return train, test


def open_image(path: str, least_size: int) -> Image.Image:
    """Decode to upright 8-bit RGB. A large JPEG is decoded smaller, which is much faster."""
    try:
        image: Any = Image.open(path)
        image.decodermaxblock = 2**20  # fed 64 kB at a time, the JPEG decoder is a tenth slower
        image.draft("RGB", (least_size, least_size))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
            image = Image.fromarray(np.uint8(np.asarray(image) >> 8))
        if image.has_transparency_data:  # as a viewer shows it, not the colour that is hidden
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
    except Exception as error:  # each format's decoder has errors of its own
        raise UserError(f"cannot read {path}: {error}") from None


def check_fit(images: int, args: argparse.Namespace) -> None:
    if (size := images * 3 * args.image_size**2) > MOST_BYTES:
        sizes = f"takes {size / 1e9:.1f} GB, over the limit of {MOST_BYTES / 1e9:.0f}"
        raise UserError(f"{args.dataset} {sizes}; train_amp.py streams images from disk")


def decode(samples: list[tuple[Any, int]], size: int, device: torch.device) -> Split:
    """Turn (file or pixels, label) pairs into tensors. Each rank decodes a share, in threads."""
    images = torch.empty(len(samples), size, size, 3, dtype=torch.uint8)
    pixels = images.numpy()

    def fill(indices: Tensor) -> None:
        for index in indices.tolist():
            source = samples[index][0]
            image = open_image(source, size) if isinstance(source, str) else Image.fromarray(source)
            pixels[index] = ImageOps.fit(image, (size, size)).convert("RGB")

    cores = (os.cpu_count() or 1) / int(os.getenv("LOCAL_WORLD_SIZE", "1"))
    with ThreadPoolExecutor(min(8, math.ceil(cores))) as pool:
        list(pool.map(fill, common.share(torch.arange(len(samples))).split(64)))
    for rank, part in enumerate(images.tensor_split(dist.get_world_size())):
        dist.broadcast(part, src=rank)  # hand each share to the other ranks
    return Split(images.to(device), torch.tensor([label for _, label in samples], device=device))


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


def list_data(args: argparse.Namespace) -> tuple[list[Any], list[Any], list[str], str]:
    """Return (file or pixels, label) pairs for each split, the classes, and what is evaluated."""
    if args.dataset == "shapes":
        classes = ["disc", "ring", "square", "triangle", "cross", "moon"]
        return draw_shapes(2250, "train"), draw_shapes(300, "test"), classes, "built in"
    if args.dataset in DOWNLOADS:
        splits = download(args.dataset, args.data_root)
        pairs = (zip(np.asarray(s.data), map(int, s.targets), strict=True) for s in splits)
        train, test = map(list, pairs)
        return train, test, splits[0].classes, "from the test set"
    return list_splits(Path(args.dataset))


def channel_statistics(images: Tensor) -> dict[str, list[float]]:
    """Return each channel's mean and deviation from a histogram, which needs no float copy."""
    counts = torch.stack([images[..., c].flatten().bincount(minlength=256) for c in range(3)])
    chances = counts.cpu().double() / images[..., 0].numel()
    levels = torch.arange(256).double() / 255
    mean = chances @ levels
    variance = (chances @ levels**2 - mean**2).clamp(min=1e-4)  # a channel may be constant
    return {"mean": mean.tolist(), "std": variance.sqrt().tolist()}


def normalise(images: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Return floats of shape (batch, 3, size, size), still channels-last in memory."""
    return ((images / 255 - mean) / std).permute(0, 3, 1, 2)


def batches(data: Split, steps: range, args: argparse.Namespace) -> Iterator[Split]:
    """Yield this rank's share of each step's batch, shifted and flipped.

    Every rank draws the whole epoch's plan, so a sample's fate does not depend on who gets it.
    """
    count, last, device = len(data.labels), args.image_size - 1, data.images.device
    line = torch.arange(args.image_size, device=device)
    first_flips = torch.from_numpy(common.generator(args.seed, "flip").random(count) < 0.5)
    for step in steps:
        epoch, position = divmod(step, count // args.batch_size)
        if position == 0 or step == steps.start:
            rng = common.generator(args.seed, "epoch", epoch)
            order = torch.from_numpy(rng.permutation(count)).to(device)
            shifts = torch.from_numpy(rng.integers(-args.shift, args.shift + 1, (count, 2, 1)))
            # Flipping on alternate epochs shows both views sooner than a coin toss does.
            flips = (first_flips ^ (epoch % 2 == 1)) & (not args.no_flip)
            shifts, flips = shifts.to(device), flips.to(device)
        chosen = common.share(order[position * args.batch_size :][: args.batch_size])
        reflected = last - (last - (line + shifts[chosen]).abs()).abs()
        rows, columns = reflected.unbind(1)
        columns = torch.where(flips[chosen, None], columns.flip(1), columns)
        images = data.images[chosen[:, None, None], rows[:, :, None], columns[:, None, :]]
        yield Split(images, data.labels[chosen])


def shrink(images: Tensor, progress: float, start_scale: float) -> Tensor:
    """Spend the first quarter of a run on smaller images, which cost less and teach as much."""
    size = max(16, round(images.shape[-1] * start_scale))
    if progress >= 0.25 or size == images.shape[-1]:
        return images
    return F.interpolate(images, size, mode="bilinear", antialias=True)


# ---- Model ---------------------------------------------------------------------------------------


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


def wide_resnet(depth: int, widen: int, classes: int) -> nn.Module:
    model, inputs = nn.Sequential(conv3x3(3, 16)), 16
    for stage, block in itertools.product(range(3), range((depth - 4) // 6)):
        outputs = 16 * widen * 2**stage
        model.append(WideBlock(inputs, outputs, stride=2 if stage > 0 and block == 0 else 1))
        inputs = outputs
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    model.extend([nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1)])
    return model.extend([nn.Flatten(), nn.Linear(inputs, classes)])


def build_model(args: argparse.Namespace, classes: int, sample: Tensor) -> nn.Module:
    """Return any module that maps (batch, 3, size, size) images to (batch, classes) logits."""
    if args.model == "fastnet":
        return FastNet(classes, args.width, sample)
    if match := re.fullmatch(r"wrn([1-9]\d{1,2})_([1-9]\d?)", args.model):
        depth, widen = map(int, match.groups())
        if depth % 6 != 4:
            raise UserError(f"--model {args.model}: the depth must be one of 10, 16, 22, 28...")
        return wide_resnet(depth, widen, classes)
    if args.model not in models.list_models(models, include=["res*", "wide_res*"]):
        raise UserError(f"--model {args.model} is not fastnet, wrnD_K or a torchvision ResNet")
    model = models.get_model(args.model, num_classes=classes)
    model.conv1, model.maxpool = conv3x3(3, 64), nn.Identity()  # the stock stem shrinks fourfold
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


class GlooSyncBatchNorm(nn.BatchNorm2d):
    """BatchNorm over all ranks' images, for CPUs, which nn.SyncBatchNorm refuses."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        count = SumOverRanks.apply(torch.tensor(x[:, 0].numel()))
        mean = SumOverRanks.apply(x.sum((0, 2, 3), dtype=torch.float64)).div(count).to(x.dtype)
        centred = x - mean[:, None, None]
        squares = centred.square().sum((0, 2, 3), dtype=torch.float64)
        variance = SumOverRanks.apply(squares).div(count).to(x.dtype)
        running_mean, running_var, batches_seen = self.buffers()
        batches_seen += 1
        momentum = self.momentum or 1 / int(batches_seen)
        running_mean.lerp_(mean.detach(), momentum)
        running_var.lerp_(variance.detach() * count / (count - 1), momentum)
        scale = self.weight * (variance + self.eps).rsqrt()
        return centred * scale[:, None, None] + self.bias[:, None, None]


def synchronise_batch_norm(model: nn.Module, device: torch.device) -> nn.Module:
    if device.type == "cuda":
        return nn.SyncBatchNorm.convert_sync_batchnorm(model)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.__class__ = GlooSyncBatchNorm  # the same state, with another forward
    return model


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


class WinogradConv(nn.Conv2d):
    """A 3x3 convolution with up to a sixth of the products (Lavin and Gray, 2016).

    To convolve is to multiply polynomials, and that takes one product at each of a few points.
    """

    def forward(self, x: Tensor) -> Tensor:
        channels, height, width = x.shape[1:]
        # It pays on small maps with many channels. Evaluation keeps the exact kernel.
        if not (x.requires_grad and height == width <= min(16, channels // 2)):
            return super().forward(x)

        def along_both_axes(matrix: Tensor, grid: Tensor) -> Tensor:
            rows = (matrix @ grid.flatten(1)).view(len(matrix), len(grid), -1)
            return (matrix @ rows).unflatten(2, grid.shape[2:])

        def channels_last(tensor: Tensor) -> Tensor:  # other layers are slow in any other layout
            return tensor.contiguous(memory_format=torch.channels_last)

        x.register_hook(channels_last)
        pixels, weights, back = winograd_matrices(height)
        filters = along_both_axes(weights, self.weight.permute(2, 3, 1, 0))
        products = along_both_axes(pixels, x.permute(2, 3, 0, 1)) @ filters
        return channels_last(along_both_axes(back, products).permute(2, 3, 0, 1))


def use_winograd(model: nn.Module) -> None:
    plain = "kernel_size=(3, 3), stride=(1, 1), padding=(1, 1), bias=False"
    for layer in model.modules():
        if type(layer) is nn.Conv2d and layer.extra_repr().endswith(plain):
            layer.__class__ = WinogradConv


# ---- Evaluation ----------------------------------------------------------------------------------


@torch.no_grad()
def evaluate(
    model: nn.Module, data: Split, mean: Tensor, std: Tensor, run: common.Run
) -> dict[str, Any]:
    """Count every image once. This takes the bare model: DDP's forward waits for all ranks."""
    for buffer in model.buffers():  # each rank has its own BatchNorm statistics; rank 0's are saved
        dist.broadcast(buffer, src=0)
    model.eval()
    meter = common.Meter(mean.device, "loss", "top1", "top5", *["top1_tta"] * run.args.tta)
    for batch in torch.arange(len(data.labels), device=mean.device).split(run.args.batch_size):
        chosen = common.share(batch)
        if len(chosen):
            images, labels = normalise(data.images[chosen], mean, std), data.labels[chosen]
            logits = model(images)
            sums = common.classification_sums(logits, labels)
            if run.args.tta:
                both = logits + model(images.flip(3))
                sums["top1_tta"] = common.classification_sums(both, labels)["top1"]
            meter.add(len(labels), loss=F.cross_entropy(logits, labels, reduction="sum"), **sums)
        run.poll()
    model.train()
    return meter.means()


# ---- Training ------------------------------------------------------------------------------------


def join_ranks(args: argparse.Namespace) -> torch.device:
    """Join the processes that torchrun started, and return this one's device."""
    gpus = 0 if args.device == "cpu" else torch.cuda.device_count()
    device, backend = torch.device("cpu"), "gloo"
    if gpus:
        device = torch.device("cuda", int(os.getenv("LOCAL_RANK", "0")) % gpus)
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # TF32
        torch.backends.cudnn.benchmark = not args.deterministic
        if int(os.getenv("LOCAL_WORLD_SIZE", "1")) <= gpus and dist.is_nccl_available():
            backend = "cpu:gloo,cuda:nccl"  # NCCL needs a GPU for each rank
    if args.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)

    if "RANK" in os.environ:
        store, rank, world_size = next(dist.rendezvous("env://"))
    else:  # plain python is a group of one, so that no later line needs a special case
        store, rank, world_size = dist.FileStore(tempfile.mkstemp()[1], 1), 0, 1
    # torchrun's store outlives a restart, so a prefix hides the last attempt's dead addresses.
    # Nodes may disagree on torchrun's count of restarts, so several nodes keep their own.
    one_node = os.getenv("GROUP_WORLD_SIZE") == "1"
    attempt = os.getenv("TORCHELASTIC_RESTART_COUNT") if one_node else store.add("attempts", 0)
    fresh_store = dist.PrefixStore(f"attempt{attempt}", store)
    dist.init_process_group(backend, store=fresh_store, rank=rank, world_size=world_size)
    if rank == 0:
        store.add("attempts", 1)
    if args.device == "cuda" and not gpus:
        raise UserError("--device cuda was asked for, but torch sees no GPU")
    return device


def choose_precision(args: argparse.Namespace, device: torch.device) -> torch.dtype:
    """Use bf16 only where the hardware has it: emulated, it is far slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # --sync_bn is for one loss curve on any number of ranks, which bf16 would blur
        native = torch.cpu._is_avx512_bf16_supported() and not args.sync_bn
    return torch.bfloat16 if common.broadcast(native) else torch.float32  # nodes may differ


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the system, and each step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-4, 0)  # M_MMAP_MAX: take every block from the heap
        mallopt(-1, -1)  # M_TRIM_THRESHOLD: never shrink the heap


def wrap_in_ddp(model: nn.Module, example: Tensor) -> Any:
    """DDP copies rank 0's weights to all ranks now, and averages gradients in each backward()."""
    network = DistributedDataParallel(model, gradient_as_bucket_view=True)
    # It regroups gradients after its first backward pass, which changes how sums round.
    # Getting that over with here gives a resumed run the same bits as an unbroken one.
    network.eval()(example).sum().backward()
    network.train().zero_grad()
    return network


def orthogonalise(matrix: Tensor, precision: torch.dtype) -> Tensor:
    """Push every singular value towards 1 with three Newton-Schulz steps (Jordan et al., 2024).

    The steps are worked out on the small square Gram matrix, and applied once at the end.
    """
    matrix = (matrix / (matrix.norm() + 1e-12)).to(precision)
    gram = matrix @ matrix.T
    factors: list[Tensor] = []
    for _ in range(3):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315))
        factors[-1].diagonal().add_(3.4445)
    return torch.linalg.multi_dot([*reversed(factors), matrix])


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum for convolution filters, and AdamW for everything else.

    Orthogonalising is costly, so the ranks take layers in turn, and send each other the results.
    """

    def __init__(self, weights: Iterator[Tensor], precision: torch.dtype, **options: Any) -> None:
        super().__init__(weights, betas=(0.85, 0.99), **options)
        self.precision = precision

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        lr = group["lr"]
        filters = [w for w in group["params"] if w.ndim == 4 and w.grad is not None]
        for index, weight in enumerate(filters):
            if not self.state[weight]:  # AdamW's load_state_dict insists on a "step"
                self.state[weight] = {"step": torch.zeros(()), "momentum": torch.zeros_like(weight)}
            momentum = self.state[weight]["momentum"].mul_(0.7).add_(weight.grad)
            if index % dist.get_world_size() == dist.get_rank():
                nesterov = weight.grad.add(momentum, alpha=0.7).movedim(1, 3)  # as it is in memory
                update = orthogonalise(nesterov.flatten(1), self.precision).view(nesterov.shape)
                weight.mul_(len(weight) ** 0.5 / weight.norm())  # a fixed norm, in place of decay
                weight.sub_(update.movedim(3, 1), alpha=lr)
            weight.grad = None  # so that AdamW passes it by
        for index, weight in enumerate(filters):  # a collective needs a contiguous view
            dist.broadcast(weight.movedim(1, 3), src=index % dist.get_world_size())
        group["lr"] = lr / 6  # biases and the head want smaller steps
        super().step()
        group["lr"] = lr


def build_optimizer(
    model: nn.Module, args: argparse.Namespace, precision: torch.dtype
) -> torch.optim.Optimizer:
    options = {"lr": args.lr, "weight_decay": args.wd, "fused": True}
    if args.optimizer == "sgd":
        return torch.optim.SGD(model.parameters(), momentum=0.9, **options)
    if args.optimizer == "adamw":
        return torch.optim.AdamW(model.parameters(), **options)
    return Muon(model.parameters(), precision, **options)


def learning_rate(step: int, steps_per_epoch: int, args: argparse.Namespace) -> float:
    epoch = step / steps_per_epoch
    decay = {
        "linear": 1 - epoch / args.epochs,
        "cosine": (1 + math.cos(math.pi * epoch / args.epochs)) / 2,
        "multistep": 0.1 ** sum(epoch >= milestone for milestone in args.lr_decay_milestones),
    }
    return args.lr * decay[args.scheduler]


def main() -> None:
    args = parse_flags()
    device = join_ranks(args)
    train_samples, test_samples, classes, source = list_data(args)
    examples = len(train_samples), len(test_samples)
    check_fit(sum(examples), args)
    fill_in_recipe(args, len(train_samples))
    steps_per_epoch = len(train_samples) // args.batch_size
    name = f"{Path(args.dataset).name}_{args.model}_{args.log_tag or ''}"
    run = common.Run(args, name, classes=classes, examples=examples)

    train = decode(train_samples, args.image_size, device)
    test = decode(test_samples, args.image_size, device)
    statistics = run.saved if "mean" in run.saved else channel_statistics(train.images)
    normalisation = {key: statistics[key] for key in ("mean", "std")}
    mean, std = torch.tensor(list(normalisation.values()), device=device)

    stride = math.ceil(train.images.numel() / 3e6)  # about a million pixels, from every class
    sample = normalise(train.images[::stride], mean, std)
    common.seed_torch(args.seed, "weights")
    model = build_model(args, len(classes), sample)
    precision = choose_precision(args, device)
    if args.sync_bn:
        model = synchronise_batch_norm(model, device)
    elif device.type == "cpu" and precision == torch.float32:
        use_winograd(model)  # cuDNN has its own, and bf16 has too few digits for it
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = build_optimizer(model, args, precision)
    if "model" in run.saved:
        common.load_weights(model, run.saved["model"])
    if "optimizer" in run.saved:
        common.load_optimizer(optimizer, run.saved["optimizer"])

    keep_freed_memory()
    network = wrap_in_ddp(model, sample[:1])
    if args.compile:
        network = torch.compile(network, dynamic=False)

    def state() -> dict[str, Any]:
        moments = optimizer.state_dict()["state"]
        return {"model": model.state_dict(), "optimizer": moments, **normalisation}

    meter = common.Meter(device, "loss", "top1", "top5")
    run.start(meter, state, args.epochs * steps_per_epoch, steps_per_epoch)
    run.say(f"{len(classes)} classes, {examples[0]} training images, {examples[1]} {source}")
    parameters = sum(weight.numel() for weight in model.parameters())
    run.say(f"{args.model}: {parameters:,} parameters, trained in {precision}")
    stream = batches(train, range(run.step, run.total_steps), args)

    while True:
        if run.evaluation_due():
            run.end_evaluation(evaluate(model, test, mean, std, run))
        if run.step == run.total_steps:
            break

        images, labels = next(stream)
        images = shrink(normalise(images, mean, std), run.step / run.total_steps, args.start_scale)
        lr = learning_rate(run.step, steps_per_epoch, args)
        for group in optimizer.param_groups:
            group["lr"] = lr
        common.seed_torch(args.seed, "dropout", run.step, dist.get_rank())

        with torch.autocast(device.type, precision, enabled=precision != torch.float32):
            logits = network(images).float()
        loss = F.cross_entropy(
            logits, labels, reduction="sum", label_smoothing=args.label_smoothing
        )
        # DDP divides by the number of ranks. Undoing that leaves the batch's mean, even with
        # uneven shares. This is the step's one exchange of gradients; no barrier is needed.
        (loss * dist.get_world_size() / args.batch_size).backward()
        optimizer.step()
        optimizer.zero_grad()

        meter.add(len(labels), loss=loss, **common.classification_sums(logits, labels))
        run.end_step(lr)
    run.finish()


if __name__ == "__main__":
    common.exit_together(main)
