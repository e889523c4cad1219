"""What the three recipes share: seeding, metrics across ranks, and checkpoints.

These are tools that a recipe calls. None decides when to train, evaluate, save or stop.
Bookkeeping travels between ranks as CPU tensors, which go over gloo and never stall a GPU.
"""

from __future__ import annotations

import argparse
import contextlib
import csv
import functools
import gc
import hashlib
import importlib
import io
import itertools
import json
import math
import multiprocessing
import os
import platform
import re
import shlex
import signal
import sys
import tempfile
import time
import traceback
import zlib
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, ClassVar, NoReturn

import numpy as np
import torch
import torch.distributed as dist

# torch.optim would import this late, and its default arguments would then keep the process group
# alive. Gloo's threads would outlive Python, which now and then aborts a run that has succeeded.
import torch.distributed.nn
from torch import Tensor, nn

Flags = argparse.Namespace
Record = dict[str, Any]


class UserError(Exception):
    """A problem for the user to fix, shown as one message with no traceback."""


# ---- Seeding -------------------------------------------------------------------------------------


def generator(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    """Return random numbers that depend on the arguments alone, such as (seed, "crop", epoch).

    Nothing is carried from step to step, so there is no generator state to save or to share.
    """
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *keys])


def seed_torch(seed: int, purpose: str, *keys: int) -> None:
    """Key torch's global generators, which initial weights and dropout draw from."""
    torch.manual_seed(int(generator(seed, purpose, *keys).integers(2**63)))


def share(batch: Tensor) -> Tensor:
    """Return this rank's rows. Shares differ by one row at most, and nothing is padded."""
    return batch.tensor_split(dist.get_world_size())[dist.get_rank()]


def choose_kernels(deterministic: bool) -> None:
    """Take a GPU's fastest kernels, or only those that give the same bits every time."""
    torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


# ---- Metrics -------------------------------------------------------------------------------------


NO_LABEL = -100  # cross_entropy gives it no loss


class Meter:
    """Sums that stay on the device until a report. Unlike means, they add up over uneven shares."""

    def __init__(self) -> None:
        self.sums: Record = {"count": 0}

    def add(self, count: int, **sums: Tensor) -> None:
        """Count some examples, with each metric's sum over them."""
        self.sums["count"] += count
        for name, value in sums.items():
            self.sums[name] = self.sums.get(name, 0) + value.detach().double()

    def means(self) -> Record:
        """Return the count and each mean over all ranks, and start again. All ranks must call."""
        totals = self.state_dict()
        self.sums = {"count": 0}
        count = int(totals.pop("count"))
        return {"count": count} | {name: total / count for name, total in totals.items() if count}

    def state_dict(self) -> dict[str, float]:
        names = broadcast(list(self.sums))  # a rank with an empty share has seen no metric
        sums = [float(self.sums.get(name, 0)) for name in names]
        totals = torch.tensor(sums, dtype=torch.float64)
        dist.all_reduce(totals)
        return dict(zip(names, totals.tolist(), strict=True))

    def load_state_dict(self, totals: dict[str, float]) -> None:
        if dist.get_rank() == 0:  # they are all ranks' totals, so one rank carries them
            self.sums = dict(totals)


def best_guesses(logits: Tensor) -> Tensor:
    return logits.topk(min(5, logits.shape[1])).indices


def classification_sums(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Return top-1 and top-5 hits, each worth 100 so that their means are percentages."""
    hits = 100 * (best_guesses(logits) == labels[:, None])
    return {"top1": hits[:, 0].sum(), "top5": hits.sum()}


class Predictions:
    """The latest evaluation's answer for each image. A rank fills in the rows of its shares."""

    def __init__(self, samples: Sequence, classes: list[str], device: torch.device) -> None:
        self.samples, self.classes = samples, classes
        self.has_labels = samples[0][1] != NO_LABEL
        self.table = torch.zeros(len(samples), 3, device=device)

    def add(self, rows: Tensor, logits: Tensor, labels: Tensor) -> None:
        confidence = logits.softmax(1).amax(1)
        self.table[rows] = torch.stack([labels, best_guesses(logits)[:, 0], confidence], dim=1)

    def gather(self) -> None:
        self.table = self.table.cpu()
        dist.all_reduce(self.table)  # each rank adds its rows, and has zeros for the rest

    def per_class(self) -> Record:
        labels, guesses = self.table.long().T[:2]
        counts = labels.bincount(minlength=len(self.classes)).tolist()
        hits = labels[labels == guesses].bincount(minlength=len(self.classes)).tolist()
        return {
            name: {"count": count, "top1": 100 * hit / count if count else None}
            for name, count, hit in zip(self.classes, counts, hits, strict=True)
        }

    def as_csv(self) -> bytes:
        def as_text(cell: str) -> str:  # which a spreadsheet would otherwise run as a formula
            return f"'{cell}" if cell.startswith(tuple("=+-@\t\r")) else cell

        names = {NO_LABEL: "", **dict(enumerate(map(as_text, self.classes)))}
        writer = csv.writer(text := io.StringIO())
        writer.writerow(["path", "label", "guess", "confidence"])
        for row, (label, guess, confidence) in enumerate(self.table.tolist()):
            source = self.samples[row][0]
            path = as_text(source) if isinstance(source, str) else row  # it may have no file
            writer.writerow([path, names[label], names[guess], f"{confidence:.4f}"])
        return text.getvalue().encode("utf-8-sig", "surrogateescape")  # Excel needs the mark


def describe(row: Record) -> str:
    """Return a row's numbers as one line of text."""
    return "  ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in row.items()
        if isinstance(value, int | float)
    )


class Reporter:
    """Writes to the console, log.txt, metrics.jsonl and TensorBoard."""

    def __init__(self, directory: Path, tensorboard: bool, step: int) -> None:
        self.log_path, self.metrics_path = directory / "log.txt", directory / "metrics.jsonl"
        self.tensorboard: Any = None
        if tensorboard:
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError:
                raise UserError("--tensorboard needs a package: pip install tensorboard") from None
            # purge_step hides the points that a killed run wrote after its last checkpoint.
            self.tensorboard = SummaryWriter(directory / "tensorboard", purge_step=step + 1)

    def say(self, line: str, live: bool = False) -> None:
        """Print and log a line. On a terminal, the next line replaces a live one."""
        shown = f"{line}\n"
        if sys.stdout.isatty():  # erase the last line, and do not wrap a live one
            shown = f"\r\033[K\033[?7l{line}\033[?7h" if live else f"\r\033[K{shown}"
        try:
            print(shown, end="", flush=True)
        except OSError:  # the terminal or the pipe has closed, and the run has yet to save
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        with self.log_path.open("a", encoding="utf-8", errors="backslashreplace") as log:
            print(line, file=log)

    def record(self, split: str, row: Record) -> None:
        with self.metrics_path.open("a") as metrics:
            print(json.dumps({"split": split, **row}), file=metrics)
        if self.tensorboard:
            for name, value in row.items():
                if isinstance(value, float):
                    self.tensorboard.add_scalar(f"{split}/{name}", value, row["step"])

    def sync(self) -> int:
        """Force the rows so far onto the disk, and return how many bytes they take."""
        if self.tensorboard:
            self.tensorboard.flush()
        with self.metrics_path.open("ab") as metrics:
            os.fsync(metrics.fileno())
            return metrics.tell()


# ---- Checkpoints: flags, and args.txt ------------------------------------------------------------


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


def full_path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def name_or_path(*names: str) -> Callable[[str], str]:
    """Return a type that gives a known name, or else a path that works from any folder."""

    def parse(text: str) -> str:
        if text in names or (text.lower() in names and not os.path.exists(text)):
            return text.lower()
        return os.path.abspath(os.path.expanduser(text))

    return parse


def milestones(text: str) -> list[float]:
    return [number(int, 1)(epoch) for epoch in text.split(",")]


def fit_milestones(given: list | None, epochs: int, usual: list, usual_epochs: int) -> list[float]:
    """Stretch the usual milestones to a run. An args.txt of format 1 spells them out, unasked."""
    if given is None or (given == usual and epochs <= usual[0]):
        return [epoch * epochs / usual_epochs for epoch in usual]
    return given


class FlagParser(argparse.ArgumentParser):
    """argparse, with flag files, and a way back from parsed flags to the lines of args.txt."""

    latest: ClassVar[FlagParser]  # the one that read the command line

    def __init__(self, doc: str, named_after: str, free: str) -> None:
        """Some flags name a new run directory. `free` ones may change when a run continues."""
        summary = f"{doc.splitlines()[0]} @FILE reads flags from a file."
        self.named_after = named_after.split()
        super().__init__(description=summary, fromfile_prefix_chars="@", allow_abbrev=False)
        self.free = {"help", "out", "deterministic", "stop_after", "tensorboard", *free.split()}
        self.typed: dict[tuple[str, str], str] = {}  # the text that each odd value came from
        self.given: set[str] = set()  # every spelling of the flags on the command line
        self.to_save_memory = "lower --batch_size"
        self.from_weights: set[str] = set()  # flags whose values --weights brings
        self.to_score: set[str] = set()  # more that it brings under --eval_only
        self.not_from_resume: set[str] = set()  # --resume brings all but these

    def parse(self, stored: Iterable[str] = (), classifier: bool = False) -> Flags:
        """Add the run's own flags, and read the command line over `stored` lines of args.txt."""
        self.set_defaults(resume=None, weights=None, eval_only=False)
        add = self.add_argument_group("run").add_argument
        add("--out", help="run directory (the one that this command left unfinished, or a new one)")
        add("--seed", type=number(int, 0), default=0, help="for all randomness (%(default)s)")
        add("--deterministic", action="store_true", help="use deterministic kernels on GPUs too")
        add("--stop_after", type=number(int, 1), help="save and exit after this many more steps")
        add("--tensorboard", action="store_true", help="also write TensorBoard event files")
        if classifier:
            add("--resume", type=full_path, help="go on from all the state in a checkpoint")
            add("--weights", type=full_path, help="start from the weights in a file")
            add("--eval_only", action="store_true", help="evaluate --weights or --resume, and stop")
            add("--log_tag", help="text for the name of a new run directory")
        FlagParser.latest = self
        self.parse_args()  # to learn which flags are given
        left_out = self._option_string_actions.keys() - self.given
        lines = [line for flag, line in by_flag(stored).items() if flag in left_out]
        return self.parse_args(sys.argv[1:] + self.convert_arg_line_to_args("\n".join(lines)))

    def _read_args_from_files(self, words: list[str]) -> list[str]:
        expanded = []
        for word in words:
            if word.startswith("@"):
                in_file = self.convert_arg_line_to_args(read_flag_file(Path(word[1:])))
                expanded += self._read_args_from_files(in_file)
            else:
                expanded.append(word)
        return expanded

    def convert_arg_line_to_args(self, text: str) -> list[str]:
        """Split an @FILE. Quotes group, # starts a comment, and a backslash is just text."""
        quoted = r""""([^"\n]*)"|'([^'\n]*)'"""
        words = re.finditer(rf"#.*|(?:{quoted}|\S)+", text)
        return [re.sub(quoted, r"\1\2", word[0]) for word in words if word[0][0] != "#"]

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    def _get_values(self, action: argparse.Action, words: list[str]) -> Any:
        same_value = (other for other in self._actions if other.dest == action.dest)
        self.given.update(*(other.option_strings for other in same_value))
        return super()._get_values(action, words)

    def _get_value(self, action: argparse.Action, text: str) -> Any:
        value = super()._get_value(action, text)
        if type(value) not in (str, int, float) and not isinstance(value, Path):
            self.typed[action.dest, repr(value)] = text  # str(value) would not read back
        return value

    def settings(self, args: Flags) -> dict[str, str]:
        """Return each flag that defines the experiment, with its line in args.txt."""
        actions = [action for action in self._actions if action.dest not in self.free]
        lines = [self.spell(action, vars(args).get(action.dest)) for action in actions]
        settings = by_flag(lines)
        # Read them back, or a flag that lost its value would silently run another experiment.
        text = " ".join(" ".join(settings.values()).splitlines())  # a value cannot span lines
        again = self.parse_args(self.convert_arg_line_to_args(text))
        for action, line in zip(actions, lines, strict=True):
            if vars(again).get(action.dest) != vars(args).get(action.dest):
                raise UserError(f"--{action.dest} has a value that args.txt cannot hold: {line!r}")
        return settings

    def spell(self, action: argparse.Action, value: Any) -> str:
        """Return the words that give a flag this value, or none if leaving it out does."""
        flag = max(action.option_strings, key=len, default="")

        def with_value(value: Any) -> str:
            several = action.nargs not in (None, "?")
            items = value if several else [value]
            texts = [self.typed.get((action.dest, repr(item)), str(item)) for item in items]
            separator = "=" if flag and len(texts) == 1 else " "
            return f"{flag}{separator}{shlex.join(texts)}".strip()

        if value is None:
            return ""
        if isinstance(action, argparse.BooleanOptionalAction):
            return action.option_strings[0 if value else -1]
        if isinstance(action, argparse._CountAction):
            return " ".join([flag] * (value - (action.default or 0)))
        if action.nargs == 0:
            return flag if value == action.const else ""
        if isinstance(action, argparse._AppendAction):
            added = value[len(action.default or []) :]
            if isinstance(action, argparse._ExtendAction):
                return with_value(added) if added else ""
            return " ".join(map(with_value, added))
        reads_back = isinstance(value, str) or (action.type and isinstance(value, int | float))
        return with_value(value) if reads_back or value is not action.default else ""


def by_flag(lines: Iterable[str]) -> dict[str, str]:
    return {re.split("[= ]", line)[0]: line for line in lines if line.strip() and line[0] != "#"}


def read_flag_file(path: Path) -> str:
    try:  # fsdecode gives the text as the command line would, whatever the locale
        return os.fsdecode(path.read_text("utf-8-sig").encode())
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_settings(directory: Path) -> dict[str, str]:
    lines = os.fsdecode((directory / "args.txt").read_bytes()).splitlines()
    return migrate_settings(by_flag(lines))


# ---- Checkpoints: moving and storing state -------------------------------------------------------

FORMAT = 2


def to_bytes(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def broadcast(value: Any) -> Any:
    """Give every rank rank 0's tensors and primitives, so nodes need no shared file system."""
    data = bytearray(to_bytes(value))
    size = torch.tensor(len(data))
    dist.broadcast(size, src=0)
    if dist.get_rank() != 0:
        data = bytearray(int(size))
    dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), src=0)
    # broadcast_object_list would run any code that it was sent; this loader accepts data only.
    return torch.load(io.BytesIO(data), weights_only=True)


def require_same(what: str, value: Any) -> None:
    """Refuse nodes whose copies of the data differ: their ranks would fall out of step."""
    if broadcast(value) != value:
        raise UserError(f"rank {dist.get_rank()} and rank 0 see different {what}")


def write_atomically(path: Path, data: bytes) -> None:
    """Leave either the old file or the whole new one, whenever the process or the disk fails."""
    partial = path.with_name(".partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise UserError(f"cannot write {path}: {error.strerror}") from None


class Ignored:
    """Stands in for the settings and scores that other projects save beside their weights."""

    NAMES = "argparse.Namespace types.SimpleNamespace pathlib.PosixPath pathlib.WindowsPath"
    NAMES += " numpy.dtype numpy.core.multiarray.scalar numpy._core.multiarray.scalar"

    def __init__(self, *_: Any) -> None: ...
    def __setstate__(self, _: Any) -> None: ...


def read_file(path: Path) -> Record:
    """Read tensors and plain values, and never run a pickle's code."""
    data = path.read_bytes()
    try:
        if path.suffix.lower() == ".safetensors":
            return importlib.import_module("safetensors.torch").load(data)
        with torch.serialization.safe_globals([(Ignored, name) for name in Ignored.NAMES.split()]):
            return dict(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))
    except ImportError:
        raise UserError(f"{path} needs a package: pip install safetensors") from None
    except Exception as error:  # a damaged file fails in many ways
        if pickled := re.search(r"GLOBAL (\S+)", str(error)):
            problem = f"holds a pickled model or object ({pickled[1]}), which could run code"
            remedy = "save the weights alone, with torch.save(model.state_dict(), FILE)"
            raise UserError(f"{path} {problem}; {remedy}") from None
        raise UserError(f"{path} is damaged, or is not a checkpoint") from None


def tensors_in(state: Any, path: str = "") -> dict[str, Tensor]:
    """Return the tensors in nested dicts, in order, under dotted names."""
    if isinstance(state, Tensor):
        return {path.removesuffix(".").replace("_orig_mod.", ""): state}  # torch.compile's prefix
    inner = state.items() if isinstance(state, dict) else ()
    return {k: v for key, value in inner for k, v in tensors_in(value, f"{path}{key}.").items()}


def read_checkpoint(path: Path, weights_only: bool = False) -> Record:
    """Read a checkpoint. With weights_only, drop its training state; anyone's file will do."""
    stored = read_file(path)
    if isinstance(stored.get("format"), int) and stored["format"] > FORMAT:
        raise UserError(f"{path} has format {stored['format']}, and needs newer code than this")
    if not {"format", "step", "model", "optimizer", "settings", "progress"} <= stored.keys():
        if weights_only:
            return {"model": tensors_in(stored)}
        raise UserError(f"{path} is not a checkpoint of these recipes")
    if weights_only:
        kept = "format model settings classes examples mean std trained held_out".split()
        return {key: stored[key] for key in kept if key in stored}
    return migrate(stored) if stored["format"] == 1 else stored


def migrate(checkpoint: Record) -> Record:
    """Read format 1, which kept the meter inside `progress`, and Muon inside `optimizer`."""
    checkpoint["settings"] = migrate_settings(checkpoint["settings"])
    totals = checkpoint["progress"].pop("unreported")
    checkpoint["meter"] = dict(zip(["count", "loss", "top1", "top5"], totals, strict=False))
    states = checkpoint["optimizer"]
    filters = sorted(index for index, state in states.items() if "momentum" in state)
    checkpoint["muon"] = {place: states.pop(index) for place, index in enumerate(filters)}
    checkpoint["optimizer"] = {
        index - sum(earlier < index for earlier in filters): state
        for index, state in states.items()
    }
    return checkpoint


def migrate_settings(settings: dict[str, str]) -> dict[str, str]:
    """Format 1's train_scratch.py skipped no images."""
    older = {"--skip_easy": "--skip_easy=0.0"} if "--start_scale" in settings else {}
    return older | settings


def state_of(thing: Any) -> Any:
    """Return what is saved of a tensor, or of anything that has a state_dict."""
    if isinstance(thing, torch.optim.Optimizer):  # not its rates and decay, which the flags set
        return thing.state_dict()["state"]
    return thing if isinstance(thing, Tensor) else thing.state_dict()


def load_state(thing: Any, state: Any) -> None:
    """Put back what state_of returned."""
    if isinstance(thing, torch.optim.Optimizer):
        state = thing.state_dict() | {"state": state}
    try:
        if isinstance(thing, Tensor):
            thing.copy_(state)
        elif state:  # a loss scaler that was off saves nothing
            thing.load_state_dict(state)
    except RuntimeError as error:
        raise UserError(f"the weights do not fit this model: {str(error)[:500]}") from None
    if isinstance(thing, torch.optim.SGD) and any(thing.state.values()):
        # Fused SGD needs momentum for all weights or for none, and some may have been frozen.
        for weight in itertools.chain(*(group["params"] for group in thing.param_groups)):
            thing.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))


def differences(stored: Record, wanted: Record, only: str = "") -> list[str]:
    """Describe all that differs, or `only` these names."""
    found = []
    for name in only.split() or wanted | stored:
        there, here = stored.get(name, "unset"), wanted.get(name, "unset")
        if there == here:
            continue
        if isinstance(there, list) and isinstance(here, list):  # class names: only the odd ones
            there, here = sorted(set(there) - set(here)), sorted(set(here) - set(there))
        there, here = (str(value).removeprefix(f"{name}=") for value in (there, here))
        found.append(f"{name} is {there} there and {here} here")
    return found


def find_weights(tensors: Record, model: Record, head: str) -> tuple[str, Record]:
    """Return the first prefix under which all but the head fit a model, and what is under it."""

    def shapes(state: Record) -> Record:
        body = (key for key in state if not key.startswith(head) and "num_batches" not in key)
        return {key: tuple(state[key].shape) for key in body}

    first_key, misfits = next(iter(model)), []
    prefixes = [key.removesuffix(first_key) for key in tensors if key.endswith(first_key)]
    for prefix in prefixes or [""]:
        found = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
        misfits.append(differences(shapes(found), shapes(model)))
        if found and not misfits[-1]:
            return prefix, found
    closest = "; ".join(min(misfits, key=len)[:3])
    raise UserError(f"the weights do not fit: {closest}. Name their architecture with --model")


def all_finite(state: Any) -> bool:
    if isinstance(state, dict):
        return all(all_finite(value) for value in state.values())
    if isinstance(state, Tensor):
        return bool(state.isfinite().all())
    return not isinstance(state, float) or math.isfinite(state)


def require_finite(state: Record, step: int) -> None:
    if not all_finite(state):
        raise UserError(f"NaN or infinity by step {step}, not saved; try a lower --lr")


# ---- Checkpoints: which files were trained on ----------------------------------------------------


def fingerprint(path: str | Path) -> int:
    """Know a file under any name, by its size and its middle."""
    file = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))  # open() takes twice as long
    try:
        size = os.lseek(file, 0, os.SEEK_END)
        os.lseek(file, max(0, size // 2 - 2048), os.SEEK_SET)
        return (size % 2**31) << 32 | zlib.crc32(os.read(file, 4096))
    finally:
        os.close(file)


class TrainedFiles:
    """The fingerprints of the files that a model has learnt from.

    Each is taken as its file is first used: reading them all at once would hold up the start.
    """

    def __init__(self, files: list, earlier: set[int]) -> None:
        self.files, self.earlier = files, torch.tensor(list(earlier), dtype=torch.long)
        self.contents = torch.zeros(len(files), dtype=torch.long)  # 0 until it is used

    def add(self, rows: Tensor) -> None:
        new = rows[self.contents[rows] == 0]
        self.contents.numpy()[new.tolist()] = [fingerprint(self.files[i][0]) for i in new.tolist()]

    def gather(self) -> Tensor:
        dist.all_reduce(self.contents, dist.ReduceOp.MAX)  # each rank has read its own shares
        return torch.cat([self.earlier, self.contents[self.contents != 0]]).unique()


def hold_out(
    folder: Path, files: list, classes: list[str], checkpoint: Record, eval_only: bool
) -> tuple[list, list, Record]:
    """Split (path, label) pairs, and never hold out one that the checkpoint trained on.

    Training holds out a tenth of each class, the same for every --seed so that runs compare.
    --eval_only takes the checkpoint's own tenth or, if some of that has gone, all that it may.
    The third result is for the next checkpoint to store.
    """
    require_same("numbers of images", len(files))
    trained = set(checkpoint.get("trained", torch.empty(0)).tolist())
    held_out = set(checkpoint.get("held_out", torch.empty(0)).tolist())
    content = functools.cache(lambda row: fingerprint(files[row][0]))

    def named(row: int) -> int:
        """A held-out file is known by its name too, since a copy of it may be among the others."""
        name = os.fsencode(files[row][0].removeprefix(str(folder)))
        return content(row) ^ (zlib.crc32(name) << 31)  # clear of the content's own checksum

    def is_unseen(row: int) -> bool:
        return content(row) not in trained or named(row) in held_out

    train, test = [], []
    for label, group in itertools.groupby(range(len(files)), key=lambda row: files[row][1]):
        rows = list(group)
        generator(0, "hold out", label).shuffle(rows)
        count = min(math.ceil(len(rows) / 10), len(rows) - 1)
        tenth = set(itertools.islice(filter(is_unseen, rows), count))
        train += [row for row in rows if row not in tenth]
        test += sorted(tenth)

    if may_hide_training(checkpoint, folder, classes, files, eval_only):
        trained.update(map(content, train))
        if (classes, (len(train), len(test))) != (checkpoint["classes"], checkpoint["examples"]):
            test = []  # it is not the split that the checkpoint had
    elif eval_only:
        train, test = [], list(filter(is_unseen, range(len(files))))
        if held_out and held_out <= set(map(named, test)):
            test = [row for row in test if named(row) in held_out]
    if checkpoint and not test:
        remedy = "put images that it has not seen in val/, and any others in train/"
        raise UserError(f"the checkpoint may have trained on any image in {folder}; {remedy}")
    record: Record = {"held_out": torch.tensor([named(row) for row in test], dtype=torch.long)}
    record["trained"] = TrainedFiles([files[row] for row in train], trained)
    return record["trained"].files, [files[row] for row in test], record


def may_hide_training(
    checkpoint: Record, folder: Path, classes: list[str], files: list, eval_only: bool
) -> bool:
    """Return whether a checkpoint that lists no files may have trained on some of these.

    Format 1 stores only counts, and so does a run on a folder with a val/ of its own.
    """
    if "held_out" in checkpoint or not set(classes) & set(checkpoint.get("classes", [])):
        return False
    dataset = checkpoint["settings"]["--dataset"].removeprefix("--dataset=")
    its_folder, (trained, tested) = Path(*shlex.split(dataset)), checkpoint["examples"]
    about_a_tenth = abs(9 * tested - trained) <= 10 * len(checkpoint["classes"])
    held_some_out = checkpoint["format"] == 1 and about_a_tenth
    is_a_split = folder.name.lower().startswith(("val", "test"))
    scored_whole = eval_only and (is_a_split or not held_some_out)
    if scored_whole or not its_folder.is_absolute():
        return False
    its_files = {fingerprint(path) for path in its_folder.rglob("*") if path.is_file()}
    # If its folder has gone, this may be it under another name.
    return not its_files or any(fingerprint(path) in its_files for path, _ in files)


# ---- Checkpoints: the run directory --------------------------------------------------------------


def refuse_differences(path: Path, stored: Record, wanted: Record, only: str = "") -> None:
    if found := differences(stored, wanted, only):
        advice = "" if only else ". Match it, or start a new run with another --out"
        raise UserError(f"{path} belongs to another experiment: {'; '.join(found)}{advice}")


def find_unfinished(command: dict[str, str]) -> list[Path]:
    """Return the unfinished runs that these flags began, newest first."""
    found = []
    for note in sorted(Path("runs").glob("*/.command"), reverse=True):
        same_flags = command in (json.loads(note.read_text()), read_settings(note.parent))
        if same_flags and not note.with_name("result.json").exists():
            found.append(note.parent)
    return found


def read_code(recipe: Path) -> dict[str, bytes]:
    """Return the recipe, this file, and any module that was imported from beside the recipe."""
    files = [str(vars(module).get("__file__")) for module in list(sys.modules.values()) if module]
    beside = [file for file in files if os.path.dirname(file) == str(recipe.absolute().parent)]
    return {path.name: path.read_bytes() for path in [recipe, *map(Path, [__file__, *beside])]}


def make_directory(args: Flags) -> Path:
    words = [os.path.basename(vars(args)[flag] or "") for flag in FlagParser.latest.named_after]
    name = re.sub(r"[^\w-]+", "_", "_".join(words)).strip("_")[:50]
    Path("runs").mkdir(exist_ok=True)
    path = first = Path("runs", f"{time.strftime('%Y-%m-%d_%H%M%S')}_{name}")
    counts = itertools.count(2)
    while True:  # the jobs of a sweep start together, and only one of them can make each name
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            return path
        path = Path(f"{first}_{next(counts)}")


def lock(directory: Path, wait: bool) -> IO:
    """Hold a directory until the returned file is closed, or this process ends in any way."""
    file = (directory / ".lock").open("a")
    try:
        os.lockf(file.fileno(), os.F_LOCK if wait else os.F_TLOCK, 0)
    except (BlockingIOError, PermissionError):
        raise UserError(f"{directory} is in use by a run that is still going") from None
    except (OSError, AttributeError):  # Windows has no such locks, nor do some clusters' disks
        pass
    return file


def claim_directory(directory: Path) -> IO:
    """Lock a directory that is empty or holds a run, and refuse any other."""
    visible = {path.name for path in directory.iterdir() if not path.name.startswith(".")}
    if visible and "args.txt" not in visible:
        raise UserError(f"{directory} holds files that are not a run's; choose another --out")
    return lock(directory, wait=False)


class RunDirectory:
    """A run's files. Every rank makes the same calls, and rank 0 alone touches the disk."""

    def __init__(self, args: Flags, recipe: str) -> None:
        """Find the run to continue, and read the `checkpoint` to start from, if there is one."""
        self.is_writer = dist.get_rank() == 0
        self.code = read_code(Path(recipe))
        self.command = FlagParser.latest.settings(args)  # before anything else fills them in
        self.notes: list[str] = []  # to say once there is a log
        self.args = args
        self.checkpoint, self.result = broadcast(self._open(args) if self.is_writer else None)

    def stored_flags(self) -> list[str]:
        """Return the lines of args.txt that the checkpoint brings: all, if this run goes on."""
        parser, settings = FlagParser.latest, self.checkpoint.get("settings", {})
        names = {flag.removeprefix("--") for flag in settings}
        if "step" not in self.checkpoint:  # only weights
            names = parser.from_weights | (parser.to_score if self.args.eval_only else set())
        elif not self.checkpoint["progress"]:  # another run's
            names -= parser.not_from_resume | {"weights", "resume"}
        return [line for flag, line in settings.items() if flag.removeprefix("--") in names]

    def _find(self) -> Path | None:
        for path in find_unfinished(self.command):
            if {file.read_bytes() for file in path.glob("code/*.py")} == set(self.code.values()):
                return path
            self.notes.append(f"{path} ran other code; to continue it with this, add --out {path}")
        return None

    def _open(self, args: Flags) -> tuple[Record, Record]:
        self.path: Any = Path(args.out).expanduser() if args.out else self._find()
        self.origin = (args.eval_only and args.weights) or args.resume or args.weights
        self.lock, result = None, {}
        if self.path and self.path.exists():
            self.lock = claim_directory(self.path)
            last = self.path / "last.pt"
            if (self.path / "result.json").exists():
                result = json.loads((self.path / "result.json").read_text())
            if last.exists():
                self.origin = last
                return read_checkpoint(last), result
            if not result and any(self.path.glob("*.pt")):
                raise UserError(f"{last} is missing; copy another of the run's checkpoints to it")
        if not self.origin:
            return {}, result
        checkpoint = read_checkpoint(self.origin, weights_only=args.eval_only or not args.resume)
        return checkpoint | {"progress": {}, "meter": {}}, result  # its reports stay with that run

    def load_weights(self, model: nn.Module, classes: list[str]) -> None:
        """Load the weights to start from, if there are any. Other classes get a new head."""
        if not self.checkpoint or "step" in self.checkpoint:  # restore loads a whole checkpoint
            return
        tensors, state = self.checkpoint["model"], model.state_dict()
        last_key = list(state)[-1]
        head, top = last_key[: last_key.rfind(".") + 1], last_key[: last_key.find(".") + 1]
        if not any(top in key for key in tensors):  # a backbone may lack a head of several layers
            head = top
        prefix, found = find_weights(tensors, state, head)
        head_keys = [key for key in state if key.startswith(head)]
        head_fits = all(key in found and found[key].shape == state[key].shape for key in head_keys)
        head_fits &= self.checkpoint.get("classes", classes) == classes
        if self.args.eval_only and not head_fits:
            raise UserError(f"the weights do not fit: their head is not for {classes[:8]}")
        keys = [key for key in state if key in found and (head_fits or key not in head_keys)]
        state.update({key: found[key] for key in keys})  # a new dict would lack its _metadata
        load_state(model, state)
        fresh = "nothing" if head_fits else f"the head, {head.rstrip('.')},"
        source = f"{self.args.weights or self.args.resume or 'torchvision'} {prefix}".rstrip(" .")
        self.notes.append(f"loaded {len(keys)} tensors from {source}; {fresh} starts fresh")

    def start(self, args: Flags, data: Record, last_step: int, steps_per_epoch: int = 0) -> None:
        """Check that this is the experiment that is stored. `data` goes into every checkpoint."""
        self.args, self.data = args, data
        if "trained" in self.checkpoint:  # what it has learnt from stays in the weights
            data.setdefault("trained", self.checkpoint["trained"])
        self.last_step, self.steps_per_epoch = last_step, steps_per_epoch
        self.settings = FlagParser.latest.settings(args)
        facts = {key: data[key] for key in data.keys() & {"classes", "examples", "features"}}
        require_same("data", facts)
        if not self.is_writer:
            return
        if self.path and (self.path / "args.txt").exists():
            refuse_differences(self.path, read_settings(self.path), self.settings)
        stored = {key: self.checkpoint[key] for key in facts if key in self.checkpoint}
        if "step" in self.checkpoint:  # this run's own, or under --resume another's
            only = "" if self.checkpoint["progress"] else "classes --model --optimizer"
            stored |= self.checkpoint["settings"]
            refuse_differences(self.origin, stored, self.settings | facts, only)
        elif args.eval_only and "classes" in stored:
            refuse_differences(self.origin, stored, facts, only="classes")
        if self.result:
            print(f"settings: {' '.join(self.settings.values())}")
            print(f"already finished: {describe(self.result)}\nrun directory: {self.path}")

    def restore(self, state: Record) -> int:
        """Load the checkpoint into `state`, begin to write, and return the steps already done."""
        done = self.checkpoint.get("step", 0)
        if done > self.last_step:
            raise UserError(f"the checkpoint is at step {done}, past the end: raise --epochs")
        if "step" in self.checkpoint:
            for key in state.keys() & self.checkpoint.keys():
                load_state(state[key], self.checkpoint[key])
        # `last` is the latest evaluation, and `best` holds the best ones, best first.
        fresh = {"seconds": 0.0, "metrics_bytes": 0, "last": {}, "best": []}
        self.progress = SimpleNamespace(**(self.checkpoint.get("progress") or fresh))
        self.reported_step, self.reported_at = done, time.monotonic()
        self.began_at = self.reported_at - self.progress.seconds
        if self.is_writer:
            self._write_preamble(done)
        if done:
            self.say(f"continuing from step {done} of {self.last_step}")
        return done

    def _write_preamble(self, done: int) -> None:
        if not self.lock:  # made only now, so that a refused command leaves nothing behind
            self.path = self.path or make_directory(self.args)
            self.path.mkdir(parents=True, exist_ok=True)
            self.lock = claim_directory(self.path)
        if not (self.path / "args.txt").exists():
            lines = "".join(f"{line}\n" for line in self.settings.values())
            write_atomically(self.path / "args.txt", os.fsencode(lines))
            write_atomically(self.path / ".command", json.dumps(self.command).encode())
        (self.path / "code").mkdir(exist_ok=True)
        for name, code in self.code.items():
            copy = self.path / "code" / name
            if copy.exists() and copy.read_bytes() != code:
                copy = copy.with_stem(f"{copy.stem}_{hashlib.sha256(code).hexdigest()[:8]}")
            write_atomically(copy, code)
        self.reporter = Reporter(self.path, self.args.tensorboard, done)
        if self.reporter.sync() > self.progress.metrics_bytes:  # rows that will be made again
            os.truncate(self.reporter.metrics_path, self.progress.metrics_bytes)

        on_gpu = torch.cuda.is_initialized()
        hardware = torch.cuda.get_device_name() if on_gpu else "CPU"
        ranks = f"{dist.get_world_size()} rank(s) on {hardware} over {dist.get_backend()}"
        versions = f"torch {torch.__version__}, Python {platform.python_version()}"
        self.say(f"{platform.node()}: {ranks}, {versions}")
        if on_gpu and dist.get_backend() == "gloo":
            self.say("there are more ranks than GPUs, so ranks share GPUs over gloo")
        self.say("\n".join([f"settings: {' '.join(self.settings.values())}", *self.notes]))

    def say(self, line: str) -> None:
        if self.is_writer:
            self.reporter.say(line)

    def report(self, split: str, step: int, metrics: Record) -> None:
        """Print and log a row of "train" or "eval" metrics."""
        require_finite(metrics, step)
        if not self.is_writer:
            return
        epoch = {"epoch": step / self.steps_per_epoch} if self.steps_per_epoch else {}
        row = {"step": step, **epoch, **metrics}
        if split == "train":
            seconds = time.monotonic() - self.reported_at
            speed = row["count"] / seconds
            left = round(seconds * (self.last_step - step) / (step - self.reported_step))
            self.reporter.record(split, row | {"examples_per_second": speed})
            del row["count"]
            unit = "images" if "classes" in self.data else "examples"
            pace = f"{speed:.0f} {unit}/s  {timedelta(seconds=left)} left"
            self.reporter.say(f"train  {describe(row)}  {pace}", live=True)
        elif step != self.progress.last.get("step"):  # a resume may repeat an evaluation
            self.reporter.record(split, row)
            self.say(f"eval   {describe(row)}")
            self.progress.last = row
            self.progress.best.append(row)
            self.progress.best.sort(key=lambda row: (-row.get("top1", 0), row.get("loss", 0)))
        self.reported_step, self.reported_at = step, time.monotonic()

    def save(self, step: int, state: Record, keep_epoch: bool = False, keep_best: int = 0) -> None:
        """Write last.pt. Right after an evaluation, also write the copies that it has earned."""
        if self.args.eval_only:
            return
        saved = {key: state_of(thing) for key, thing in state.items()}  # all ranks take part
        if "held_out" in self.data:
            saved["trained"] = self.data["trained"].gather()
        if not self.is_writer:
            return
        require_finite(saved, step)
        progress = self.progress
        progress.seconds = time.monotonic() - self.began_at
        progress.metrics_bytes = self.reporter.sync()
        header = {"format": FORMAT, "step": step, "settings": self.settings}
        data = to_bytes(header | self.data | saved | {"progress": vars(progress)})
        write_atomically(self.path / "last.pt", data)
        if progress.last.get("step") == step and progress.last == progress.best[0]:
            write_atomically(self.path / "best.pt", data)
        if keep_epoch:
            write_atomically(self.path / f"epoch_{step // self.steps_per_epoch}.pt", data)
        if keep_best:
            name = "best_{top1:.2f}_step{step}.pt"
            if progress.last in progress.best[:keep_best]:
                write_atomically(self.path / name.format(**progress.last), data)
            for row in progress.best[keep_best : keep_best + 1]:  # the one just pushed out
                (self.path / name.format(**row)).unlink(missing_ok=True)
        del progress.best[max(keep_best, 1) :]

    def say_stopped(self, step: int) -> None:
        if self.is_writer:
            self.say(f"stopped at step {step} of {self.last_step} in {self.path}")
            self.say("run the same command again to continue")

    def finish(self, predictions: Predictions | None = None) -> None:
        """Write result.json, which marks the run as complete."""
        if predictions:
            predictions.gather()
        if not self.is_writer:
            return
        result = self.progress.last | {"seconds": time.monotonic() - self.began_at}
        if predictions:
            write_atomically(self.path / "predictions.csv", predictions.as_csv())
        if predictions and predictions.has_labels:
            result["per_class"] = classes = predictions.per_class()
            scored = [(row["top1"], name) for name, row in classes.items() if row["count"]]
            weakest = (f"{name} {top1:.1f}%" for top1, name in sorted(scored)[:3])
            self.say(f"weakest classes: {', '.join(weakest)}")
        text = json.dumps(result | {"best": self.progress.best[0]}, indent=2)
        write_atomically(self.path / "result.json", text.encode())
        self.say(f"result {describe(result)}")
        self.say(f"run directory: {self.path}")


# ---- Checkpoints: stopping and restarting together -----------------------------------------------

SAVE_EVERY_SECONDS = 120
STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
CALLS = itertools.count()  # a notebook may call main more than once


class StopVote:
    """Turns a signal to any rank, or any rank's clock, into one decision at one step on all."""

    def __init__(self) -> None:
        self.signalled = self.stop = self.save = False
        self.calls_between_votes = self.calls_left = 1
        self.voted_at = self.saved_at = time.monotonic()
        for each in STOP_SIGNALS:
            under_nohup = each.name == "SIGHUP" and signal.getsignal(each) == signal.SIG_IGN
            if not under_nohup:
                signal.signal(each, lambda *_: setattr(self, "signalled", True))

    def stop_due(self) -> bool:
        """Return whether any rank has been told to stop. The ranks vote about once a second."""
        self.calls_left -= 1
        if self.calls_left > 0:
            return self.stop
        now = time.monotonic()
        waited, self.voted_at = now - self.voted_at, now
        votes = torch.tensor([self.signalled, now - self.saved_at > SAVE_EVERY_SECONDS, waited])
        dist.all_reduce(votes, dist.ReduceOp.MAX)
        stop, save, waited = votes.tolist()
        self.stop, self.save = bool(stop), bool(save)
        # Clocks differ, so the ranks also agree on how many calls to skip before the next vote.
        self.calls_left = math.ceil(self.calls_between_votes / max(waited, 0.5))
        self.calls_between_votes = self.calls_left
        return self.stop

    def save_due(self) -> bool:
        """Return True once every SAVE_EVERY_SECONDS, going by the last vote."""
        due, self.save = self.save, False
        if due:
            self.saved_at = time.monotonic()
        return due


def rendezvous() -> tuple[dist.Store, int, int]:
    """Return a store where the ranks can meet, even after a restart, with the rank and count."""
    if dist.is_initialized():  # by an earlier call of main
        dist.destroy_process_group()
    if sys.platform == "linux" and os.getenv("WORLD_SIZE") == os.getenv("LOCAL_WORLD_SIZE"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # one node needs no port on the network
    if "RANK" not in os.environ:  # plain python is a group of one, and needs no special case
        return dist.FileStore(tempfile.mkstemp()[1], 1), 0, 1
    store, rank, world_size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, so a prefix hides the last attempt's dead addresses.
    # Nodes may disagree on torchrun's count of restarts, so several nodes keep their own.
    if os.getenv("GROUP_WORLD_SIZE") == "1":
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    else:
        attempt = store.add("attempts", 0)
    fresh_store = dist.PrefixStore(f"attempt{attempt}.{next(CALLS)}", store)
    if fresh_store.add("arrived", 1) == world_size:  # every rank has read the count by now
        store.add("attempts", 1)
    return fresh_store, rank, world_size


def explain(error: BaseException) -> str:
    """Return one message for a failure that the user can fix, and a traceback for any other."""
    if isinstance(error, UserError | OSError):
        return f"error: {error}"
    if isinstance(error, KeyboardInterrupt):
        return "interrupted before training began"
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate mem", str(error)):
        return f"error: out of memory; {FlagParser.latest.to_save_memory}"
    if operation := re.search(r"\S+ does not have a deterministic implementation", str(error)):
        return f"error: {operation[0]}; leave out --deterministic"
    return f"rank {os.getenv('RANK', '0')} failed:\n{traceback.format_exc()}"


def announce(cause: str, call: int) -> None:
    """Show the first cause of failure on any rank, once on each node."""
    cause = cause.encode(errors="backslashreplace").decode()
    first_on_node = os.getenv("LOCAL_RANK", "0") == "0"
    if dist.group.WORLD is not None:
        # A rank that fails alone breaks the others' next collective. They find its cause here.
        # It prints the cause itself, since under NCCL they may wait in silence.
        with contextlib.suppress(dist.DistError):  # the store's host may be what failed
            store = dist.PrefixStore(f"call{call}", dist.group.WORLD.get_group_store())
            cause = store.compare_set("cause", "", cause).decode()
            first_on_node = store.add(f"failures on node {os.getenv('GROUP_RANK')}", 1) == 1
    if summary := os.getenv("TORCHELASTIC_ERROR_FILE"):  # torchrun ends by showing this file
        write_atomically(Path(summary), json.dumps({"message": cause}).encode())
    if first_on_node:
        print(cause, file=sys.stderr)


def exit_together(main: Callable[[], None]) -> None:
    """Call main. If it fails on any rank, every rank exits non-zero with the first cause."""
    gc.freeze()  # spares every later collection a walk over all that torch has imported
    call = next(CALLS)
    handlers = {each: signal.getsignal(each) for each in STOP_SIGNALS}
    try:
        main()
        if dist.is_initialized():
            dist.all_reduce(torch.zeros(1))  # no rank claims success while rank 0 may yet fail
            dist.destroy_process_group()
            gc.collect()  # DDP's cycles would keep the group, and so gloo's threads, alive
    except (Exception, KeyboardInterrupt) as error:
        announce(explain(error), call)
        sys.exit(1)
    finally:
        # Loader workers ignore SIGTERM, so Python would wait for ever for any that are stranded.
        if hasattr(signal, "SIGCHLD"):  # or else the loader takes their end for a crash
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for worker in multiprocessing.active_children():
            worker.kill()
        for each, handler in handlers.items():
            signal.signal(each, handler)
