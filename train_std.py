"""Regression on meta-test episodes: a step-based loop, and choosing what to parallelise.

    torchrun --nproc_per_node 2 train_std.py --episodes 64
    torchrun --nproc_per_node 2 train_std.py --episodes 64 --online
    torchrun --nproc_per_node 2 train_std.py --dataset my_tasks.npz

An episode is a small problem with its own training and test examples. Meta-learners are compared
with standard ("std") learning, which trains a fresh network on each. This reports its mean loss.

torchrun starts this file once for each process, or rank. Episodes are independent, so the cheapest
way to use many ranks is to give each its own: no gradient ever travels. A rank stacks its small
networks, so that one batched matrix product does the work of many tiny ones. Only with fewer
episodes than ranks does DDP split each batch. Ctrl-C saves and stops, and the same command
continues. Read as far as you need:

1. The lesson: main, with the whole loop.
2. The rest of DDP: evaluate, join_ranks, wrap_in_ddp, and saving episodes from many ranks.
3. What to edit: build_model, the optimizer, the episodes and the flags.
4. What you can skip: reading an .npz file, and checking that a job fits.
"""

from __future__ import annotations

import ast
import inspect
import itertools
import math
import os
import zipfile
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer, lr_scheduler
from torch.utils.data import default_collate

import common
from common import Flags, Record, UserError, number, one_of

# ---- 1. The lesson -------------------------------------------------------------------------------


def main() -> None:
    args = parse_flags()
    device = join_ranks(args)
    run = common.RunDirectory(args, __file__)  # finds the checkpoint to start from, if there is one
    args = parse_flags(run.stored_flags())  # a flag that is left out takes the stored value
    source = Sines() if args.dataset == "sine" else Examples(args)
    widths = [source.inputs, *[args.hidden] * args.layers, source.outputs]
    check_fit(args, widths, device)

    # A rank takes its share of the episodes. With too few to go round, it takes them all.
    all_episodes = torch.arange(args.episodes)
    episodes = (all_episodes if splits_batches(args) else common.share(all_episodes)).tolist()
    data = default_collate([make_episode(source, episode, args) for episode in episodes])
    data = {name: values.to(device) for name, values in data.items()}
    model = ddp_model = build_model(episodes, widths, args).to(device)  # mostly, no DDP is needed
    if splits_batches(args):
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)  # statistics of the whole batch
        ddp_model = wrap_in_ddp(model, data["x_train"][:, :1])
    optimizer, scheduler = build_optimizer(model, args, run.checkpoint.get("step", 0))

    scaling = {name: data[name] for name in ("x_mean", "x_std", "y_mean", "y_std")}
    facts = {"examples": source.examples, "features": (source.inputs, source.outputs)}
    run.start(args, facts | {"scaling": gather_episodes(scaling, args)}, args.steps)
    if run.result:  # it has finished already
        return

    meter = common.Meter()  # sums each metric here, and over all ranks when asked for means
    vote = common.StopVote()  # from now on, Ctrl-C and SIGTERM only ask for a stop
    state = {  # all that is saved and restored
        "model": AllEpisodes(model, episodes, args),
        "optimizer": AllEpisodes(optimizer, episodes, args),
        "meter": meter,
    }
    done = run.restore(state)
    sharing = "DDP splits each batch" if splits_batches(args) else "ranks take whole episodes"
    run.say(f"{args.episodes} episode(s), {args.steps} steps; {sharing}")
    stream = batches(episodes, done, device, args)
    each_episode = torch.arange(len(episodes), device=device)[:, None]

    # The first iteration trains nothing: it repeats an evaluation that a kill cut short.
    for step in range(done, args.steps + 1):
        evaluation_due = step > 0 and (step % args.eval_every == 0 or step == args.steps)

        if step > done:
            batch = next(stream)  # example indices, of shape (batch, episodes)
            indices = (common.share(batch) if splits_batches(args) else batch).T
            x, y = data["x_train"][each_episode, indices], data["y_train"][each_episode, indices]
            squares = F.mse_loss(ddp_model(x), y, reduction="none")  # (episodes, batch, outputs)
            losses = squares.mean(2).sum(1)
            # Summed over episodes, each model gets the gradient that it would get alone.
            # Under DDP, backward() adds gradients up over the ranks, and divides by their number.
            # Undoing that division leaves the whole batch's mean, even with uneven shares.
            ranks_sharing = dist.get_world_size() if splits_batches(args) else 1
            (losses.sum() * (ranks_sharing / len(batch))).backward()
            lr = scheduler.get_last_lr()[0]
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

            meter.add(indices.numel(), loss=(losses.detach() * data["y_std"] ** 2).sum())
            if evaluation_due or (args.print_freq and step % args.print_freq == 0):
                require_finite(losses, episodes, step)  # only now, since looking waits for a GPU
                run.report("train", step, meter.means() | {"lr": lr})

        if evaluation_due:
            run.report("eval", step, evaluate(model, data, episodes, step, args))
            run.save(step, state)  # all ranks call it, and rank 0 writes
            if step == args.steps:
                return run.finish()

        # A rank that stopped alone would leave the others waiting for its sums, so they vote.
        stop = vote.stop_due() or step - done == args.stop_after
        if stop or vote.save_due():  # also every two minutes, in case of a kill with no warning
            run.save(step, state)
        if stop:
            return run.say_stopped(step)


def splits_batches(args: Flags) -> bool:
    """With fewer episodes than ranks, all ranks hold the same models, and share each batch."""
    return args.episodes < dist.get_world_size()


# ---- 2. The rest of DDP --------------------------------------------------------------------------


@torch.no_grad()
def evaluate(model: nn.Module, data: Record, episodes: list[int], step: int, args: Flags) -> Record:
    """Return each episode's mean squared error in the data's units, and the mean of those."""
    total, size = args.episodes, data["x_test"].shape[1]
    indices = common.share(torch.arange(size)) if splits_batches(args) else torch.arange(size)
    model.eval()
    errors = torch.zeros(total, dtype=torch.float64)
    for batch in indices.split(args.eval_batch_size):
        squares = (model(data["x_test"][:, batch]) - data["y_test"][:, batch]).square()
        errors[episodes] += (squares.mean(2).sum(1) * data["y_std"] ** 2).cpu()
    model.train()
    dist.all_reduce(errors)  # each rank adds its part, and has zeros for the rest
    losses = errors / size
    baselines = common.Meter()
    baselines.add(len(episodes), loss=data["baseline_loss"].sum())
    require_finite(losses, list(range(total)), step)
    return {
        "loss": losses.mean().item(),
        "baseline_loss": baselines.means()["loss"],
        "standard_error": losses.std().item() / math.sqrt(total) if total > 1 else None,
        "count": total * size,
        "episode_losses": losses.tolist(),
    }


def require_finite(losses: Tensor, episodes: list[int], step: int) -> None:
    if not losses.isfinite().all():
        episode = episodes[int(losses.isfinite().byte().argmin())]
        raise UserError(f"episode {episode} has a NaN or infinite loss by step {step}; lower --lr")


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


def wrap_in_ddp(model: nn.Module, example: Tensor) -> Any:
    """DDP copies rank 0's weights to all ranks now, and averages gradients in each backward()."""
    ddp_model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    # DDP sends gradients in buckets, and repacks those after its first backward pass. That changes
    # how sums round, so get it over with here, or a resumed run would not give the same bits.
    ddp_model.eval()(example).sum().backward()
    ddp_model.train().zero_grad()
    return ddp_model


class AllEpisodes:
    """Saves a model or an optimizer with every rank's episodes, to suit any number of ranks."""

    def __init__(self, stacked: Any, episodes: list[int], args: Flags) -> None:
        self.stacked, self.episodes, self.args = stacked, episodes, args

    def state_dict(self) -> Record:
        return gather_episodes(common.state_of(self.stacked), self.args)

    def load_state_dict(self, state: Record) -> None:
        common.load_state(self.stacked, self.select(state))

    def select(self, state: Any) -> Any:
        """Cut this rank's episodes out of a checkpoint, which joins all along the first axis."""
        if isinstance(state, dict):
            return {name: self.select(value) for name, value in state.items()}
        if state.ndim == 0:
            return state
        return state.unflatten(0, (self.args.episodes, -1))[self.episodes].flatten(0, 1)


def gather_episodes(state: Any, args: Flags) -> Any:
    """Join every rank's episodes on rank 0."""
    if isinstance(state, dict):
        return {name: gather_episodes(value, args) for name, value in state.items()}
    if state.ndim == 0 or splits_batches(args):  # the same on every rank
        return state
    if dist.get_rank() != 0:
        dist.send(state.cpu(), dst=0)
        return state
    rows = state.cpu().unflatten(0, (math.ceil(args.episodes / dist.get_world_size()), -1))
    whole = rows.new_empty(args.episodes, *rows.shape[1:])
    for rank, part in enumerate(whole.tensor_split(dist.get_world_size())):
        if rank == 0:
            part.copy_(rows)
        else:
            dist.recv(part, src=rank)
    return whole.flatten(0, 1)


# ---- 3. What to edit -----------------------------------------------------------------------------
# Activations are (episodes, batch, features), and every weight has the episodes first.


def build_model(episodes: list[int], widths: list[int], args: Flags) -> nn.Module:
    rngs = [common.generator(args.seed, "weights", episode) for episode in episodes]
    model = nn.Sequential()
    for inputs, outputs in itertools.pairwise(widths[:-1]):
        model.append(StackedLinear(rngs, inputs, outputs))
        if args.norm == "batch":
            model.append(StackedBatchNorm(len(episodes), outputs))
        model.append(nn.ReLU(inplace=True))
    return model.append(StackedLinear(rngs, *widths[-2:]))


class StackedLinear(nn.Module):
    """One nn.Linear for each episode, initialised as nn.Linear is."""

    def __init__(self, rngs: list[np.random.Generator], inputs: int, outputs: int) -> None:
        super().__init__()
        draws = np.stack([rng.random((inputs + 1, outputs), dtype=np.float32) for rng in rngs])
        values = torch.from_numpy(2 * draws - 1) / math.sqrt(inputs)
        self.weight = nn.Parameter(values[:, :-1].contiguous().clone())
        self.bias = nn.Parameter(values[:, -1:].contiguous().clone())

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class StackedBatchNorm(nn.Module):
    """One BatchNorm over all episodes' features side by side, which keeps them independent."""

    def __init__(self, episodes: int, features: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(episodes * features)

    def forward(self, x: Tensor) -> Tensor:
        side_by_side = x.transpose(0, 1)
        return self.norm(side_by_side.flatten(1)).view(side_by_side.shape).transpose(0, 1)


def build_optimizer(model: nn.Module, args: Flags, done: int) -> tuple[Optimizer, Any]:
    """Return the optimizer and the scheduler, with the rate that is due after `done` steps."""
    if args.wd and args.optimizer == "Rprop":
        raise UserError("Rprop has no weight decay; leave out --wd")
    defaults = {"lr": args.lr, "weight_decay": args.wd}
    if args.optimizer in ("Adam", "AdamW"):
        defaults["fused"] = True
    if args.optimizer == "AdamW":
        defaults["betas"] = (0.9, 0.9)  # a short memory suits a run of a few hundred steps
    kind = getattr(torch.optim, args.optimizer)
    optimizer = construct(kind, model.parameters(), args.optimizer_args, **defaults)

    kind = getattr(lr_scheduler, "LambdaLR" if args.scheduler == "none" else args.scheduler)
    defaults = {"T_max": args.steps, "total_steps": args.steps, "max_lr": args.lr}
    scheduler = construct(kind, optimizer, args.scheduler_args, lr_lambda=lambda _: 1, **defaults)
    optimizer.step()  # does nothing without gradients, but a scheduler warns if it goes first
    for _ in range(min(done, args.steps)):  # replayed, so that a checkpoint needs no scheduler
        scheduler.step()
    return optimizer, scheduler


def construct(kind: type, target: Any, text: str | None, **defaults: Any) -> Any:
    """Call an optimizer or scheduler class with the defaults it takes and the user's keywords."""
    options = {k: v for k, v in defaults.items() if k in inspect.signature(kind).parameters}
    try:
        call: Any = ast.parse(f"call({text or ''})", mode="eval").body
        if call.args:
            raise ValueError("write each as name=value")
        options |= {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        return kind(target, **options)
    except Exception as error:
        raise UserError(f"cannot make {kind.__name__}({text or ''}): {error}") from None


class Sines:
    """The sine episode of Lee et al., ICML 2024: map a noisy wave to one of another phase."""

    inputs = outputs = 50
    examples = None

    def draw(self, rng: np.random.Generator, tasks: int, shots: int) -> tuple[Any, Any]:
        """Return one episode's x and y, each of shape (tasks, shots, features)."""
        frequency = rng.uniform(0.1, 1.1, (tasks, 1, 1))
        x_phase, y_phase = rng.uniform(0, 2 * np.pi, (2, tasks, 1, 1))
        amplitude = rng.uniform(0.5, 1.5, (tasks, shots, 1))
        angle = 2 * np.pi * frequency * np.linspace(0, 10, self.inputs)
        x = amplitude * np.sin(angle + x_phase)
        return x + rng.normal(0, 0.1, x.shape), amplitude * np.sin(angle + y_phase)


def make_episode(source: Sines | Examples, episode: int, args: Flags) -> Record:
    """Return an episode's examples, scaled by statistics of its training half alone."""
    rng = common.generator(args.seed, "episode", episode)
    x, y = source.draw(rng, args.tasks, args.train_shots + args.test_shots)
    x_train, x_test = (np.concatenate(half) for half in np.split(x, [args.train_shots], axis=1))
    y_train, y_test = (np.concatenate(half) for half in np.split(y, [args.train_shots], axis=1))
    x_mean, x_std, y_mean, y_std = np.array([0.0, 1.0, 0.0, 1.0])  # sines need no scaling
    if isinstance(source, Examples):
        x_mean, y_mean = x_train.mean(0), y_train.mean(0)
        x_std = np.where(np.ptp(x_train, axis=0) > 0, x_train.std(0), 1)
        y_std = (y_train - y_mean).std() or 1.0  # one scale for all outputs keeps the loss's shape
    # An input that mostly has one value in training can lie hundreds of deviations out in a test.
    near_constant = np.mean(x_train == np.median(x_train, axis=0), axis=0) >= 0.7
    limit = np.where(near_constant, 5, np.inf)
    return {
        "x_train": np.float32(((x_train - x_mean) / x_std).clip(-limit, limit)),
        "x_test": np.float32(((x_test - x_mean) / x_std).clip(-limit, limit)),
        "baseline_loss": np.mean((y_test - y_train.mean(0)) ** 2),  # of predicting the mean
        "y_train": np.float32((y_train - y_mean) / y_std),
        "y_test": np.float32((y_test - y_mean) / y_std),
        **{"x_mean": x_mean, "x_std": x_std, "y_mean": y_mean, "y_std": y_std},
    }


def batches(episodes: list[int], done: int, device: torch.device, args: Flags) -> Iterator[Tensor]:
    """Yield each further step's example indices, of shape (batch, episodes)."""
    size = args.tasks * args.train_shots
    if args.online:  # examples left over join other batches: a baseline should see them all
        orders = [common.generator(args.seed, "order", i).permutation(size) for i in episodes]
        yield from torch.tensor(np.stack(orders, -1), device=device).tensor_split(args.steps)[done:]
        return
    steps = 100  # drawn at once, since making a generator costs more than using it
    for block in itertools.count(done // steps):
        rngs = [common.generator(args.seed, "batches", i, block) for i in episodes]
        draws = np.stack([rng.integers(size, size=(steps, args.batch_size)) for rng in rngs], -1)
        yield from torch.tensor(draws[max(0, done - block * steps) :], device=device)


# Only optimizers that treat each weight by itself: any other would couple the stacked episodes.
OPTIMIZERS = "Adam AdamW SGD RMSprop Adagrad Adadelta Adamax NAdam RAdam ASGD Rprop".split()
SCHEDULERS = [
    *"none CosineAnnealingLR CosineAnnealingWarmRestarts OneCycleLR CyclicLR".split(),
    *"StepLR MultiStepLR ExponentialLR PolynomialLR LinearLR ConstantLR".split(),
]


def parse_flags(stored: Iterable[str] = ()) -> Flags:
    free = "device print_freq eval_every eval_batch_size"  # to change on a resume
    parser = common.FlagParser(__doc__, named_after="dataset", free=free)
    parser.to_save_memory = "lower --episodes, --hidden, --batch_size or --eval_batch_size"
    count, amount = number(int, 1), number(float, 0)

    add = parser.add_argument_group("data").add_argument
    add("--dataset", type=common.name_or_path("sine"), default="sine", help="sine, or an .npz file")
    add("--episodes", type=count, default=16, help="each trains its own model (%(default)s)")
    add("--tasks", type=count, default=10, help="in an episode (%(default)s)")
    add("--train_shots", type=count, default=10, help="training examples a task (%(default)s)")
    add("--test_shots", type=count, default=10, help="test examples a task (%(default)s)")

    add = parser.add_argument_group("model").add_argument
    add("--device", **one_of(["auto", "cpu", "cuda"]), default="auto", help="(%(default)s)")
    add("--hidden", type=count, default=64, help="width (%(default)s)")
    add("--layers", type=number(int, 0, 1000), default=3, help="hidden layers (%(default)s)")
    add("--norm", **one_of(["none", "batch"]), default="none", help="(%(default)s)")

    add = parser.add_argument_group("training").add_argument
    add("--steps", type=count, default=500, help="of batches drawn with replacement (%(default)s)")
    add("--online", action="store_true", help="one shuffled pass, in place of --steps")
    add("--batch_size", type=count, help="examples an episode, across ranks (32; online, 2)")
    add("--optimizer", **one_of(OPTIMIZERS), default="AdamW", help="(%(default)s)")
    add("--optimizer_args", help='its keyword arguments, such as "betas=(0.9, 0.99)"')
    add("--lr", type=amount, default=0.01, help="learning rate (%(default)s)")
    add("--wd", type=amount, help="weight decay (0.3 for AdamW, else 0)")
    add("--scheduler", **one_of(SCHEDULERS), default="CosineAnnealingLR", help="(%(default)s)")
    add("--scheduler_args", help="its keyword arguments, such as step_size=2000,gamma=0.5")

    add = parser.add_argument_group("reports").add_argument
    add("--print_freq", "-p", type=number(int, 0), default=100, help="in steps (%(default)s)")
    add("--eval_every", type=count, default=500, help="in steps (%(default)s)")
    add("--eval_batch_size", type=count, default=256, help="examples an episode (%(default)s)")

    args = parser.parse(stored)
    args.batch_size = args.batch_size or (2 if args.online else 32)
    if args.wd is None:  # strong decay nearly halves the error on sines
        args.wd = 0.3 if args.optimizer == "AdamW" else 0.0
    if args.online:
        args.batch_size = min(args.batch_size, args.tasks * args.train_shots)
        args.steps = args.tasks * args.train_shots // args.batch_size
    return args


# ---- 4. What you can skip: reading an .npz file, and checking that a job fits --------------------


class Examples:
    """The user's .npz: arrays x, y and task, with one row for each example."""

    def __init__(self, args: Flags) -> None:
        path, tasks, shots = args.dataset, args.tasks, args.train_shots + args.test_shots
        if os.path.exists(path) and not zipfile.is_zipfile(path):
            raise UserError(f"{path} is not an .npz; make one: np.savez(FILE, x=, y=, task=)")
        try:
            with np.load(path, allow_pickle=False) as file:
                x, y, task = (np.atleast_1d(file[name]) for name in ("x", "y", "task"))
        except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
            if "allow_pickle" in str(error):
                remedy = "save x and y with .astype(float), and task with .astype(str)"
                raise UserError(f"{path} holds Python objects, as pandas gives; {remedy}") from None
            raise UserError(f"cannot read arrays x, y and task from {path}: {error}") from None
        if not len(x) == len(y) == task.size:
            raise UserError(f"{path}: x, y and task have lengths {len(x)}, {len(y)}, {task.size}")
        for name, array in (("x", x), ("y", y)):
            if array.dtype.kind not in "biuf" or not array.size or not np.isfinite(array).all():
                raise UserError(f"{path}: {name} must hold numbers, with no NaN or infinity")
        if (task != task).any():
            raise UserError(f"{path}: task holds NaN")
        names, sizes = np.unique(task, return_counts=True)
        if len(names) < tasks:
            raise UserError(f"{path} has {len(names)} tasks, too few for --tasks {tasks}")
        if sizes.min() < shots:
            smallest = f"task {names[sizes.argmin()]} has {sizes.min()} examples"
            raise UserError(f"{path}: {smallest}; --train_shots and --test_shots need {shots}")
        self.x, self.y = x.reshape(len(x), -1), y.reshape(len(y), -1)
        self.examples, self.inputs, self.outputs = len(x), self.x.shape[1], self.y.shape[1]
        self.rows_by_task = np.split(task.ravel().argsort(kind="stable"), sizes.cumsum()[:-1])

    def draw(self, rng: np.random.Generator, tasks: int, shots: int) -> tuple[Any, Any]:
        chosen = rng.choice(len(self.rows_by_task), tasks, replace=False)
        rows = np.stack([rng.choice(self.rows_by_task[i], shots, replace=False) for i in chosen])
        return self.x[rows].astype(float), self.y[rows].astype(float)


def check_fit(args: Flags, widths: list[int], device: torch.device) -> None:
    """Refuse a job that these ranks cannot run, before anything is allocated."""
    sharers = dist.get_world_size() if splits_batches(args) else 1
    if args.norm == "batch" and sharers > 1 and device.type == "cpu":
        remedy = f"use --episodes {sharers} or more, fewer ranks, or --norm none"
        raise UserError(f"BatchNorm cannot share a batch between CPU ranks: {remedy}")
    if args.batch_size < (least := max(sharers, 2 if args.norm == "batch" else 1)):
        raise UserError(f"--batch_size {args.batch_size} is too small; this job needs {least}")

    weights = sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(widths))
    data = args.tasks * (args.train_shots + args.test_shots) * (widths[0] + widths[-1])
    activations = args.batch_size * sum(widths)
    # Training keeps four floats a weight, and saving a checkpoint makes six more.
    needed = 4 * max(args.episodes, sharers) * (10 * weights + 2 * data + 4 * activations)
    if hasattr(os, "sysconf"):  # Windows has none
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if device.type == "cuda":
            gpu_memory = torch.cuda.get_device_properties(device).total_memory
            memory = min(memory, gpu_memory * dist.get_world_size())
        if needed > memory:
            sizes = f"about {needed / 1e9:,.0f} GB of memory, and there is {memory / 1e9:,.0f}"
            raise UserError(f"--episodes {args.episodes} of this size need {sizes}")


if __name__ == "__main__":
    common.exit_together(main)
