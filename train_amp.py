"""Mixed-precision classification on images that stream from disk.

    torchrun --nproc_per_node 2 train_amp.py
    torchrun --nproc_per_node 2 train_amp.py --dataset my_photos --pretrained
    torchrun --nproc_per_node 8 train_amp.py --dataset imagenet --model resnet50 --accum 2

The lesson is autocast, loss scaling and gradient accumulation under DDP (see train_step),
behind an input pipeline that keeps the device busy: workers decode and crop to uint8, and the
device does the rest a batch at a time. To train a model of your own, edit build_model.
"""

import argparse
import contextlib
import ctypes
import io
import itertools
import math
import os
import platform
import re
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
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
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, models

import common
from common import UserError

# ---- Flags ---------------------------------------------------------------------------------------

DOWNLOADS = {"cifar10": datasets.CIFAR10, "cifar100": datasets.CIFAR100}
DATASETS = ("stripes", *DOWNLOADS)
OPTIMIZERS = "SGD AdamW Adam RMSprop Adagrad Adadelta Adafactor Adamax NAdam RAdam ASGD".split()
PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "off": torch.float32}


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
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = min(12, (cores or 1) // int(os.getenv("LOCAL_WORLD_SIZE", "1")))

    add = parser.add_argument_group("data").add_argument
    known = f"{', '.join(DATASETS)} or a folder (%(default)s)"
    add("--dataset", type=dataset_name, default="stripes", help=known)
    add("--data_root", type=full_path, default="data", help="for downloads (%(default)s)")
    add("--image_size", type=number(int, 8, 4096), help="in pixels (224; CIFAR, 32; stripes, 16)")
    add("--workers", type=number(int, 0, 256), default=workers, help="a rank (here, %(default)s)")

    add = parser.add_argument_group("model").add_argument
    add("--model", type=str.lower, default="resnet18", help="from torchvision (%(default)s)")
    add("--pretrained", action="store_true", help="start from torchvision's ImageNet weights")
    add("--freeze_bn", action="store_true", help="keep BatchNorm layers as they start")
    add("--sync_bn", action="store_true", help="BatchNorm over all ranks' images (GPUs only)")
    add("--compile", action="store_true", help="use torch.compile")

    add = parser.add_argument_group("training").add_argument
    add("--amp", **one_of(["auto", *PRECISIONS]), default="auto", help="precision (%(default)s)")
    add("--epochs", type=count, help="passes over the data (30; stripes, 4)")
    add("--batch_size", type=count, default=64, help="across ranks and --accum (%(default)s)")
    add("--accum", type=count, default=1, help="parts to split a batch into (%(default)s)")
    add("--optimizer", **one_of(OPTIMIZERS), default="SGD", help="(%(default)s)")
    add("--lr", type=amount, help="learning rate (0.02 for SGD, else 0.001)")
    add("--wd", type=amount, default=1e-4, help="weight decay (%(default)s)")
    add("--clip_grad", type=amount, default=0.0, help="largest gradient norm (0: no limit)")
    schedules = one_of(["cosine", "multistep", "constant"])
    add("--scheduler", **schedules, default="cosine", help="(%(default)s)")
    add("--warmup_epochs", type=amount, default=1.0, help="of a rising rate (%(default)s)")
    add("--lr_decay_milestones", type=milestones, default="15,25", help="epochs (%(default)s)")
    add("--loss", **one_of(["ce", "bce", "ce+bce"]), default="ce", help="(%(default)s)")
    add("--bce_weight", type=amount, default=1.0, help="of bce in the loss (%(default)s)")
    add("--label_smoothing", type=number(float, 0, 1), default=0.0, help="(%(default)s)")
    add("--eval_every", type=count, default=1, help="in epochs (%(default)s)")
    add("--keep_best", type=number(int, 0), default=0, help="checkpoints to keep (%(default)s)")
    add_classifier_flags(parser)
    add_run_flags(parser)

    args = parser.parse()
    sizes = {"stripes": 16, "cifar10": 32, "cifar100": 32}
    args.image_size = args.image_size or sizes.get(args.dataset, 224)
    args.epochs = args.epochs or (4 if args.dataset == "stripes" else 30)
    if args.lr is None:
        args.lr = 0.02 if args.optimizer == "SGD" else 0.001
    if args.eval_only and not (args.weights or args.resume or args.pretrained):
        parser.error("--eval_only needs --weights, --resume or --pretrained")
    return args


# ---- Data ----------------------------------------------------------------------------------------

EXTENSIONS = (*datasets.folder.IMG_EXTENSIONS, ".jfif", ".gif", ".avif", ".heic")
SMALL = 64  # up to this --image_size, images are shifted; above it, they are cropped as photos
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def list_archives(kind: Any, root: Path) -> tuple[Path, list[tuple[str, str]]]:
    """Return the folder that a data set's archives go in, and each one's URL and checksum."""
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


def list_data(args: argparse.Namespace) -> tuple[list[Any], list[Any], list[str], str]:
    """Return (file or pixels, label) pairs for each split, the classes, and what is evaluated."""
    if args.dataset == "stripes":
        classes = ["vertical", "horizontal", "diagonal", "checked"]
        return draw_stripes(640, "train"), draw_stripes(160, "test"), classes, "built in"
    if args.dataset in DOWNLOADS:
        splits = download(args.dataset, args.data_root)
        train, test = (list(zip(split.data, split.targets, strict=True)) for split in splits)
        return train, test, splits[0].classes, "from the test set"
    return list_splits(Path(args.dataset))


class Luck(NamedTuple):
    """How one image is augmented, as random numbers from 0 to 1."""

    area: float
    stretch: float
    left: float
    top: float
    flip: float


class Batches(Dataset):
    """Maps (epoch, indices) to uint8 images and labels. An epoch of None means evaluation."""

    def __init__(self, samples: list[Any], size: int, seed: int) -> None:
        self.samples, self.size, self.seed = samples, size, seed

    def __getitem__(self, key: tuple[int | None, list[int]]) -> tuple[Tensor, Tensor]:
        epoch, indices = key
        sources = [self.samples[index][0] for index in indices]
        labels = torch.tensor([self.samples[index][1] for index in indices], dtype=torch.long)
        images = torch.empty(len(indices), self.size, self.size, 3, dtype=torch.uint8)
        if epoch is None:
            for row, source in enumerate(sources):
                images[row] = self.centre(source, 1.0 if self.size <= SMALL else 0.875)
            return images, labels

        # Keyed by sample: it does not matter which rank or worker gets here, or when.
        generators = [common.generator(self.seed, "augment", epoch, index) for index in indices]
        draws = [Luck(*rng.random(5).tolist()) for rng in generators]
        augment = self.shift if self.size <= SMALL else self.crop
        for row, (source, luck) in enumerate(zip(sources, draws, strict=True)):
            pixels = augment(source, luck)
            images[row] = pixels.flip(1) if luck.flip < 0.5 else pixels
        return images, labels

    def open(self, source: str | np.ndarray, fraction: float) -> Image.Image:
        """Open an image large enough that this fraction of its side still has all the detail."""
        if isinstance(source, str):
            return open_image(source, math.ceil(self.size / fraction))
        return Image.fromarray(source)

    def resize(self, image: Image.Image) -> Tensor:
        """On uint8, torch is several times faster than Pillow, and fastest with height first."""
        pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8)
        pixels = pixels.view(1, image.height, image.width, 3).permute(0, 3, 1, 2)
        for width in (image.width, self.size):
            pixels = F.interpolate(pixels, (self.size, width), mode="bilinear", antialias=True)
        return pixels[0].permute(1, 2, 0)

    def centre(self, source: str | np.ndarray, fraction: float) -> Tensor:
        image = self.open(source, fraction)
        side = math.ceil(min(image.size) * fraction)
        left, top = (image.width - side) // 2, (image.height - side) // 2
        return self.resize(image.crop((left, top, left + side, top + side)))

    def shift(self, source: str | np.ndarray, luck: Luck) -> Tensor:
        """Pad by an eighth with the mirror image, and crop at random."""
        pad = self.size // 8
        padded = np.pad(self.centre(source, 1.0), [(pad, pad), (pad, pad), (0, 0)], "reflect")
        left, top = int(luck.left * (2 * pad + 1)), int(luck.top * (2 * pad + 1))
        return torch.from_numpy(padded[top : top + self.size, left : left + self.size])

    def crop(self, source: str | np.ndarray, luck: Luck) -> Tensor:
        """Crop a quarter of the area or more, at 3:4 to 4:3."""
        fraction, stretch = math.sqrt(0.25 + 0.75 * luck.area), (4 / 3) ** (luck.stretch - 0.5)
        image = self.open(source, fraction)
        side = fraction * math.sqrt(image.width * image.height)
        side = min(side, image.width / stretch, image.height * stretch)
        width, height = max(1, int(side * stretch)), max(1, int(side / stretch))
        left = int(luck.left * (image.width - width + 1))
        top = int(luck.top * (image.height - height + 1))
        return self.resize(image.crop((left, top, left + width, top + height)))


def training_keys(size: int, batch_size: int, steps: range, seed: int) -> Iterator[Any]:
    """Yield this rank's share of each step's batch. A resume skips ahead with no decoding."""
    for step in steps:
        epoch, position = divmod(step, size // batch_size)
        if position == 0 or step == steps.start:
            order = torch.from_numpy(common.generator(seed, "order", epoch).permutation(size))
        yield epoch, common.share(order[position * batch_size :][:batch_size]).tolist()


def ignore_stop_signals(worker_id: int) -> None:
    """torchrun signals the workers too. They must live until their rank has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def make_loader(
    samples: list[Any], keys: Iterable[Any], args: argparse.Namespace, device: torch.device
) -> DataLoader:
    return DataLoader(
        Batches(samples, args.image_size, args.seed),
        sampler=keys,
        batch_size=None,  # a key names a whole batch, which may be empty in evaluation
        num_workers=args.workers,  # each keeps two batches ready
        persistent_workers=args.workers > 0,
        pin_memory=device.type == "cuda",
        worker_init_fn=ignore_stop_signals,
    )


def on_device(loader: DataLoader, mean: Tensor, std: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield normalised batches. They cross to the device as uint8, a quarter of the bytes."""
    scale, offset = 1 / (255 * std), -mean / std
    try:
        for images, labels in loader:
            images = images.to(mean.device, non_blocking=True).float()
            row = images.shape[2], 1  # a whole row vectorises, where three channels would not
            torch.addcmul(offset.repeat(row), images, scale.repeat(row), out=images)
            yield images.permute(0, 3, 1, 2), labels.to(mean.device, non_blocking=True)
    except UserError as error:  # the loader puts its worker's traceback before the message
        raise UserError(str(error).rpartition("UserError: ")[2].strip()) from None


# ---- Model ---------------------------------------------------------------------------------------


def build_model(name: str, classes: int, small_stem: bool) -> nn.Module:
    """Return any module that maps (batch, 3, size, size) images to (batch, classes) logits."""
    model = models.get_model(name, num_classes=classes)
    if small_stem and isinstance(model, models.ResNet):  # the stock stem shrinks images fourfold
        model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
    return model


def check_model(args: argparse.Namespace, device: torch.device) -> None:
    if args.model not in models.list_models(models):
        raise UserError(f"--model {args.model} is not one of torchvision's classifiers")
    if args.model in ("googlenet", "inception_v3"):
        raise UserError(f"--model {args.model} has auxiliary heads, which this loss does not train")
    if args.sync_bn and device.type != "cuda":
        raise UserError("--sync_bn needs GPUs; on CPUs, leave it out or use --freeze_bn")


def pretrained_weights(name: str) -> dict[str, Any]:
    weights = models.get_model_weights(name)["DEFAULT"]
    socket.setdefaulttimeout(10)  # torchvision sets none
    try:
        state = models.get_model(name, weights=weights, progress=sys.stderr.isatty()).state_dict()
    except Exception as error:
        folder = Path(torch.hub.get_dir(), "checkpoints")
        raise UserError(f"cannot fetch {weights.url} ({error}); put it in {folder}") from None
    return {"model": state, "mean": weights.transforms().mean, "std": weights.transforms().std}


def prepare_model(saved: dict[str, Any], classes: list[str], args: argparse.Namespace) -> nn.Module:
    """Build the model and load any saved weights, with a new head if the classes are new."""
    weights = saved.get("model", {})
    small_stem = args.image_size <= SMALL
    if "conv1.weight" in weights:
        small_stem = weights["conv1.weight"].shape[-1] == 3
    common.seed_torch(args.seed, "weights")
    model = build_model(args.model, len(classes), small_stem)
    if weights:
        fresh = model.state_dict()
        last_layer = list(fresh)[-1].rpartition(".")[0]
        head = {key: fresh[key] for key in fresh if key.startswith(f"{last_layer}.")}
        resized = any(key in weights and weights[key].shape != head[key].shape for key in head)
        if resized and args.eval_only:
            raise UserError(f"--eval_only: the weights' head is not for {len(classes)} classes")
        new_classes = resized or saved.get("classes", classes) != classes
        common.load_weights(model, weights | head if new_classes else weights)
    if args.freeze_bn:
        for layer in batch_norms(model):
            layer.requires_grad_(False)
    try:
        with torch.no_grad():
            model.eval()(torch.zeros(1, 3, args.image_size, args.image_size))
    except (RuntimeError, AssertionError) as error:
        problem = f"--model {args.model} does not take --image_size {args.image_size}"
        raise UserError(f"{problem}: {error}") from None
    return nn.SyncBatchNorm.convert_sync_batchnorm(model) if args.sync_bn else model


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [
        layer for layer in model.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)
    ]


def set_training(model: nn.Module, freeze_bn: bool) -> None:
    model.train()
    for layer in batch_norms(model):
        layer.train(not freeze_bn)


def choose_precision(name: str, device: torch.device) -> str:
    """Resolve `auto`. A type that the hardware only emulates is far slower than fp32."""
    if name != "auto":
        return name
    if device.type == "cpu":
        return "bf16" if torch.cpu._is_avx512_bf16_supported() else "off"
    generation = torch.cuda.get_device_capability(device)[0]
    return "bf16" if generation >= 8 else "fp16" if generation == 7 else "off"


# ---- Evaluation ----------------------------------------------------------------------------------


@torch.no_grad()
def evaluate(
    model: nn.Module, batches: Iterator[Any], autocast: torch.autocast, run: common.Run
) -> dict[str, Any]:
    """Count every image once. This takes the bare model: DDP's forward waits for all ranks."""
    for buffer in model.buffers():  # each rank has its own BatchNorm statistics; rank 0's are saved
        dist.broadcast(buffer, src=0)
    model.eval()
    meter = common.Meter(next(model.parameters()).device, "loss", "top1", "top5")
    for images, labels in batches:
        if len(labels):
            with autocast:
                logits = model(images).float()
            loss = F.cross_entropy(logits, labels, reduction="sum")
            meter.add(len(labels), loss=loss, **common.classification_sums(logits, labels))
        run.poll()
    set_training(model, run.args.freeze_bn)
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


def build_optimizer(
    model: nn.Module, args: argparse.Namespace, fp16: bool
) -> torch.optim.Optimizer:
    options = {"lr": args.lr, "weight_decay": args.wd}
    if args.optimizer == "SGD":
        options["momentum"] = 0.9
    # Fused SGD leaves garbage in its momentum if the scaler skips the very first step.
    if args.optimizer in ("SGD", "Adam", "AdamW") and not fp16:
        options["fused"] = True
    return getattr(torch.optim, args.optimizer)(model.parameters(), **options)


def learning_rate(step: int, steps_per_epoch: int, args: argparse.Namespace) -> float:
    epoch = step / steps_per_epoch
    warmup = min(1, (step + 1) / max(1, args.warmup_epochs * steps_per_epoch))
    decay = {
        "cosine": (1 + math.cos(math.pi * epoch / args.epochs)) / 2,
        "multistep": 0.1 ** sum(epoch >= milestone for milestone in args.lr_decay_milestones),
        "constant": 1.0,
    }
    return args.lr * warmup * decay[args.scheduler]


def summed_loss(logits: Tensor, labels: Tensor, args: argparse.Namespace) -> Tensor:
    classes, smoothing = logits.shape[1], args.label_smoothing
    targets = F.one_hot(labels, classes) * (1 - smoothing) + smoothing / classes
    ce = F.cross_entropy(logits, targets, reduction="sum")
    bce = args.bce_weight * F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
    return {"ce": ce, "bce": bce, "ce+bce": ce + bce}[args.loss]


def train_step(
    network: DistributedDataParallel,
    optimizer: torch.optim.Optimizer,
    scaler: torch.GradScaler,
    autocast: torch.autocast,
    batch: tuple[Tensor, Tensor],
    meter: common.Meter,
    args: argparse.Namespace,
) -> None:
    images, labels = (tensor.tensor_split(args.accum) for tensor in batch)
    statistics = [buffer.clone() for buffer in network.buffers() if scaler.is_enabled()]
    outputs = []
    for part in range(args.accum):
        # Gradients add up on each rank and cross the network once, with the last part.
        # DDP decides this in the forward pass, so no_sync has to cover that too.
        with network.no_sync() if part < args.accum - 1 else contextlib.nullcontext():
            with autocast:  # the forward pass alone: backward follows the types that it chose
                logits = network(images[part]).float()
            loss = summed_loss(logits, labels[part], args)
            # DDP divides by the number of ranks. Undoing that leaves the batch's mean, even with
            # uneven shares. The scaler multiplies further, so small fp16 gradients do not vanish.
            scaler.scale(loss * dist.get_world_size() / args.batch_size).backward()
        outputs.append((logits, labels[part], loss))

    if args.clip_grad:
        scaler.unscale_(optimizer)  # the limit is for the true gradients
        nn.utils.clip_grad_norm_(network.parameters(), args.clip_grad)
    # One rank's overflow has reached all ranks in the averaged gradients, so they skip together.
    scale = scaler.get_scale()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()

    if scaler.get_scale() >= scale:
        for logits, targets, loss in outputs:
            meter.add(len(targets), loss=loss, **common.classification_sums(logits, targets))
    elif scale < 2**-8:
        raise UserError("the loss is NaN or infinite at any scale; lower --lr or use --amp bf16")
    else:  # skipped; the scaler guards the weights, but not BatchNorm's running statistics
        for buffer, before in zip(network.buffers(), statistics, strict=True):
            buffer.copy_(before)


def main() -> None:
    args = parse_flags()
    device = join_ranks(args)
    check_model(args, device)
    train, test, classes, source = list_data(args)
    args.batch_size = min(args.batch_size, len(train))
    least = dist.get_world_size() * args.accum * (1 if args.freeze_bn else 2)  # BatchNorm needs 2
    if args.batch_size < least and not args.eval_only:
        raise UserError(f"a batch of {args.batch_size} is too small: --batch_size must be {least}+")
    steps_per_epoch = len(train) // args.batch_size
    name = f"{Path(args.dataset).name}_{args.model}_{args.log_tag or ''}"
    run = common.Run(args, name, classes=classes, examples=(len(train), len(test)))

    saved = run.saved
    if args.pretrained and not saved:  # one download, and no shared file system needed
        saved = common.broadcast(pretrained_weights(args.model) if dist.get_rank() == 0 else None)
    normalisation = {key: saved.get(key, IMAGENET[key]) for key in ("mean", "std")}
    mean, std = torch.tensor(list(normalisation.values()), device=device)
    model = prepare_model(saved, classes, args)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    precision = common.broadcast(choose_precision(args.amp, device))  # nodes may differ
    autocast = torch.autocast(device.type, PRECISIONS[precision], enabled=precision != "off")
    scaler = torch.GradScaler(device.type, enabled=precision == "fp16")  # bf16 has fp32's range
    optimizer = build_optimizer(model, args, fp16=scaler.is_enabled())
    if "optimizer" in saved:
        common.load_optimizer(optimizer, saved["optimizer"])
    if saved.get("scaler"):  # empty unless that run was fp16 too
        scaler.load_state_dict(saved["scaler"])

    keep_freed_memory()
    network = wrap_in_ddp(model, torch.zeros(1, 3, args.image_size, args.image_size, device=device))
    set_training(network, args.freeze_bn)
    if args.compile:
        network = torch.compile(network)

    def state() -> dict[str, Any]:
        training = {"optimizer": optimizer.state_dict()["state"], "scaler": scaler.state_dict()}
        return {"model": model.state_dict(), **training, **normalisation}

    meter = common.Meter(device, "loss", "top1", "top5")
    run.start(meter, state, args.epochs * steps_per_epoch, steps_per_epoch)
    run.say(f"{len(classes)} classes, {len(train)} training images, {len(test)} {source}")
    reason = ", the fastest that this hardware has" if args.amp == "auto" else ""
    run.say(f"precision: {precision.replace('off', 'fp32')}{reason}")

    keys = training_keys(len(train), args.batch_size, range(run.step, run.total_steps), args.seed)
    stream = on_device(make_loader(train, keys, args, device), mean, std)
    parts = torch.arange(len(test)).split(max(1, args.batch_size // args.accum))
    test_loader = make_loader(test, [(None, common.share(p).tolist()) for p in parts], args, device)

    while True:
        if run.evaluation_due():
            run.end_evaluation(evaluate(model, on_device(test_loader, mean, std), autocast, run))
        if run.step == run.total_steps:
            break

        batch = next(stream)
        lr = learning_rate(run.step, steps_per_epoch, args)
        for group in optimizer.param_groups:
            group["lr"] = lr
        common.seed_torch(args.seed, "dropout", run.step, dist.get_rank())
        train_step(network, optimizer, scaler, autocast, batch, meter, args)
        run.end_step(lr)
    run.finish()


if __name__ == "__main__":
    common.exit_together(main)
