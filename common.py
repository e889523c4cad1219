"""What the three recipes share: seeding, metrics across ranks, and checkpoints.

These are tools that a recipe calls. None decides when to train, evaluate, save or stop.
Bookkeeping travels between ranks as CPU tensors, which go over gloo and never stall a GPU.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import hashlib
import io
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
from collections.abc import Callable, Iterable
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch
import torch.distributed as dist

# torch.optim would import this late, and its default arguments would then keep the process group
# alive. Gloo's threads would outlive Python, which now and then aborts a run that has succeeded.
import torch.distributed.nn
from filelock import FileLock, Timeout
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


def seed_torch(seed: int, purpose: str, *keys: int, cpu_only: bool = False) -> None:
    """Key torch's global generators, which initial weights, dropout and transforms draw from."""
    generators: Any = torch.default_generator if cpu_only else torch
    generators.manual_seed(int(generator(seed, purpose, *keys).integers(2**63)))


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


def classification_sums(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Return top-1 and top-5 hits, each worth 100 so that their means are percentages."""
    guesses = logits.topk(min(5, logits.shape[1])).indices
    hits = 100 * (guesses == labels[:, None])
    return {"top1": hits[:, 0].sum(), "top5": hits.sum()}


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
        if not sys.stdout.isatty():
            print(line, flush=True)
        elif live:
            print(f"\r\033[K\033[?7l{line}\033[?7h", end="", flush=True)  # erase; do not wrap
        else:
            print(f"\r\033[K{line}", flush=True)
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


class FlagParser(argparse.ArgumentParser):
    """argparse, with flag files, and a way back from parsed flags to the lines of args.txt."""

    latest: ClassVar[FlagParser]  # the one that read the command line

    def __init__(self, doc: str, named_after: str, free: str) -> None:
        """Some flags name a new run directory. `free` ones may change when a run continues."""
        summary = f"{doc.splitlines()[0]} @FILE reads flags from a file."
        self.named_after = named_after.split()
        super().__init__(description=summary, fromfile_prefix_chars="@", allow_abbrev=False)
        self.free = {"help", "out", "deterministic", "stop_after", "tensorboard", *free.split()}
        self.typed: dict[tuple[str, str], str] = {}

    def parse(self, classifier: bool = False) -> Flags:
        """Add the flags for seeding, stopping and the run directory, and read the command line."""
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
        try:
            return self.parse_args()
        except UnicodeError:
            self.error("a flag file is not UTF-8 text; save it as UTF-8")

    def convert_arg_line_to_args(self, line: str) -> list[str]:
        """Split a line of an @FILE. Quotes group, # starts a comment, a backslash is just text."""
        quoted = r""""([^"]*)"|'([^']*)'"""
        words = re.finditer(rf"#.*|(?:{quoted}|\S)+", line.lstrip("\ufeff"))
        return [re.sub(quoted, r"\1\2", word[0]) for word in words if word[0][0] != "#"]

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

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
        again = self.parse_args(self.convert_arg_line_to_args(" ".join(settings.values())))
        for action, line in zip(actions, lines, strict=True):
            changed = vars(again).get(action.dest) != vars(args).get(action.dest)
            if changed or len(line.splitlines()) > 1:
                raise UserError(f"--{action.dest} has a value that args.txt cannot hold: {line!r}")
        return settings

    def spell(self, action: argparse.Action, value: Any) -> str:
        """Return the words that give a flag this value, or none if leaving it out does."""
        flag = max(action.option_strings, key=len, default="")

        def with_value(value: Any) -> str:
            several = action.nargs not in (None, "?")
            items = value if several else [value]
            texts = [self.typed.get((action.dest, repr(item)), str(item)) for item in items]
            separator = "=" if flag and not several else " "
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


def read_settings(directory: Path) -> dict[str, str]:
    return by_flag((directory / "args.txt").read_text("utf-8-sig", "surrogateescape").splitlines())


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


def read_checkpoint(path: Path, weights_only: bool = False) -> Record:
    """Read a checkpoint. With weights_only, drop its training state; a state dict will do too."""
    with path.open("rb") as file:
        try:
            stored = dict(torch.load(file, map_location="cpu", weights_only=True))
        except Exception:  # a damaged file fails in many ways
            raise UserError(f"{path} is damaged, or is not a checkpoint") from None
    if weights_only and stored and all(isinstance(value, Tensor) for value in stored.values()):
        return {"model": {re.sub(r"^(module\.|_orig_mod\.)+", "", k): v for k, v in stored.items()}}
    if isinstance(stored.get("format"), int) and stored["format"] > FORMAT:
        raise UserError(f"{path} has format {stored['format']}, and needs newer code than this")
    if not {"format", "step", "model", "optimizer", "settings", "progress"} <= stored.keys():
        raise UserError(f"{path} is not a checkpoint of these recipes")
    if weights_only:
        return {key: stored[key] for key in ("model", "classes", "mean", "std") if key in stored}
    return migrate(stored) if stored["format"] == 1 else stored


def migrate(checkpoint: Record) -> Record:
    """Read format 1, which kept the meter inside `progress`, and Muon inside `optimizer`."""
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


def load_weights(model: nn.Module, checkpoint: Record, classes: list[str], whole: bool) -> None:
    """Load the weights to start from. Unless they must be `whole`, new classes get a new head."""
    if not checkpoint or "step" in checkpoint:  # a run that goes on restores all its state
        return
    weights, fresh = checkpoint["model"], model.state_dict()
    last_layer = list(fresh)[-1].rpartition(".")[0]
    head = {key: fresh[key] for key in fresh if key.startswith(f"{last_layer}.")}
    resized = any(key in weights and weights[key].shape != head[key].shape for key in head)
    if resized and whole:
        raise UserError(f"the weights do not fit: their head is not for {len(classes)} classes")
    new_classes = resized or checkpoint.get("classes", classes) != classes
    load_state(model, weights | head if new_classes else weights)


def all_finite(state: Any) -> bool:
    if isinstance(state, dict):
        return all(all_finite(value) for value in state.values())
    if isinstance(state, Tensor):
        return bool(state.isfinite().all())
    return not isinstance(state, float) or math.isfinite(state)


def require_finite(state: Record, step: int) -> None:
    if not all_finite(state):
        raise UserError(f"NaN or infinity by step {step}, not saved; try a lower --lr")


# ---- Checkpoints: the run directory --------------------------------------------------------------


def refuse_differences(path: Path, stored: Record, wanted: Record, only: str = "") -> None:
    """Name all that differs between a stored run and this one, or `only` these names."""
    differences = []
    for name in only.split() or sorted(stored.keys() | wanted.keys()):
        there, here = stored.get(name, "unset"), wanted.get(name, "unset")
        if there == here:
            continue
        if isinstance(there, list) and isinstance(here, list):  # class names: only the odd ones
            there, here = sorted(set(there) - set(here)), sorted(set(here) - set(there))
        there, here = (str(value).removeprefix(f"{name}=") for value in (there, here))
        differences.append(f"{name} is {there} there and {here} here")
    if differences:
        advice = "" if only else ". Match it, or start a new run with another --out"
        raise UserError(f"{path} belongs to another experiment: {'; '.join(differences)}{advice}")


def find_unfinished(command: dict[str, str]) -> Path | None:
    """Return the newest unfinished run that these flags began."""
    for note in sorted(Path("runs").glob("*/.command"), reverse=True):
        same_flags = command in (json.loads(note.read_text()), read_settings(note.parent))
        if same_flags and not note.with_name("result.json").exists():
            return note.parent
    return None


def new_directory(args: Flags) -> Path:
    words = [os.path.basename(vars(args)[flag] or "") for flag in FlagParser.latest.named_after]
    name = re.sub(r"[^\w-]+", "_", "_".join(words)).strip("_")[:50]
    while (path := Path("runs", f"{time.strftime('%Y-%m-%d_%H%M%S')}_{name}")).exists():
        time.sleep(0.1)
    return path


def claim_directory(directory: Path) -> FileLock:
    """Lock a directory that is empty or holds a run, and refuse any other."""
    visible = {path.name for path in directory.iterdir() if not path.name.startswith(".")}
    if visible and "args.txt" not in visible:
        raise UserError(f"{directory} holds files that are not a run's; choose another --out")
    lock = FileLock(directory / ".lock")
    try:
        lock.acquire(timeout=6)  # a killed run's loader workers can hold it for 5 s more
    except Timeout:
        raise UserError(f"{directory} is in use by a run that is still going") from None
    return lock


class RunDirectory:
    """A run's files. Every rank makes the same calls, and rank 0 alone touches the disk."""

    def __init__(self, args: Flags, recipe: str) -> None:
        """Find the run to continue, and read the `checkpoint` to start from, if there is one."""
        self.is_writer = dist.get_rank() == 0
        self.sources = [Path(recipe), Path(__file__)]
        self.command = FlagParser.latest.settings(
            args
        )  # before the data or the model fill anything in
        self.checkpoint, self.result = broadcast(self._open(args) if self.is_writer else None)

    def _open(self, args: Flags) -> tuple[Record, Record]:
        self.path: Any = Path(args.out).expanduser() if args.out else find_unfinished(self.command)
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

    def start(self, args: Flags, data: Record, last_step: int, steps_per_epoch: int = 0) -> None:
        """Check that this is the experiment that is stored. `data` goes into every checkpoint."""
        self.args, self.data = args, data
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
            self.path = self.path or new_directory(self.args)
            self.path.mkdir(parents=True)
            self.lock = claim_directory(self.path)
        if not (self.path / "args.txt").exists():
            lines = "".join(f"{line}\n" for line in self.settings.values())
            write_atomically(self.path / "args.txt", os.fsencode(lines))
        write_atomically(self.path / ".command", json.dumps(self.command).encode())
        (self.path / "code").mkdir(exist_ok=True)
        for source in self.sources:
            code, copy = source.read_bytes(), self.path / "code" / source.name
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
        self.say(f"settings: {' '.join(self.settings.values())}")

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
            self.progress.best.sort(key=lambda row: (-row.get("top1", 0), row["loss"]))
        self.reported_step, self.reported_at = step, time.monotonic()

    def save(self, step: int, state: Record, keep_epoch: bool = False, keep_best: int = 0) -> None:
        """Write last.pt. Right after an evaluation, also write the copies that it has earned."""
        if self.args.eval_only:
            return
        saved = {key: state_of(thing) for key, thing in state.items()}  # all ranks take part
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
        self.say(f"stopped at step {step} of {self.last_step} in {self.path}")
        self.say("run the same command again to continue")

    def finish(self) -> None:
        """Write result.json, which marks the run as complete."""
        if self.is_writer:
            result = self.progress.last | {"seconds": time.monotonic() - self.began_at}
            text = json.dumps(result | {"best": self.progress.best[0]}, indent=2)
            write_atomically(self.path / "result.json", text.encode())
            self.say(f"result {describe(result)}")
            self.say(f"run directory: {self.path}")


# ---- Checkpoints: stopping and restarting together -----------------------------------------------

SAVE_EVERY_SECONDS = 120
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopVote:
    """Turns a signal to any rank, or any rank's clock, into one decision at one step on all."""

    def __init__(self) -> None:
        self.signalled = self.stop = self.save = False
        self.calls_between_votes = self.calls_left = 1
        self.voted_at = self.saved_at = time.monotonic()
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: setattr(self, "signalled", True))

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
    if "RANK" not in os.environ:  # plain python is a group of one, and needs no special case
        return dist.FileStore(tempfile.mkstemp()[1], 1), 0, 1
    store, rank, world_size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, so a prefix hides the last attempt's dead addresses.
    # Nodes may disagree on torchrun's count of restarts, so several nodes keep their own.
    if os.getenv("GROUP_WORLD_SIZE") == "1":
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    else:
        attempt = store.add("attempts", 0)
    fresh_store = dist.PrefixStore(f"attempt{attempt}", store)
    if fresh_store.add("arrived", 1) == world_size:  # every rank has read the count by now
        store.add("attempts", 1)
    return fresh_store, rank, world_size


def exit_together(main: Callable[[], None]) -> None:
    """Call main. If it fails on any rank, every rank exits non-zero with the first cause."""
    gc.freeze()  # spares every later collection a walk over all that torch has imported
    cause = None
    try:
        main()
        if dist.is_initialized():
            dist.all_reduce(torch.zeros(1))  # no rank claims success while rank 0 may yet fail
            dist.destroy_process_group()
            gc.collect()  # DDP's cycles would keep the group, and so gloo's threads, alive
    except (UserError, OSError) as error:
        cause = f"error: {error}"
    except KeyboardInterrupt:
        cause = "interrupted before training began"
    except Exception:
        cause = f"rank {os.getenv('RANK', '0')} failed:\n{traceback.format_exc()}"
    # Loader workers ignore SIGTERM, so Python would wait for ever for any that an error stranded.
    if hasattr(signal, "SIGCHLD"):  # or else the loader takes their end for a crash
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for worker in multiprocessing.active_children():
        worker.kill()
    if cause is None:
        return

    cause = cause.encode(errors="backslashreplace").decode()
    if dist.group.WORLD is not None:
        # A rank that fails alone breaks the others' next collective. They find its cause here.
        with contextlib.suppress(dist.DistError):  # the store's host may be what failed
            cause = dist.group.WORLD.get_group_store().compare_set("cause", "", cause).decode()
    if os.getenv("LOCAL_RANK", "0") == "0":
        print(cause, file=sys.stderr)
    if summary := os.getenv("TORCHELASTIC_ERROR_FILE"):  # torchrun ends by showing this file
        write_atomically(Path(summary), json.dumps({"message": cause}).encode())
    sys.exit(1)
