"""Launching the recipes, and reading what they leave behind."""

import contextlib
import csv
import importlib
import json
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image

import common

ROOT = Path(__file__).resolve().parent.parent
TIMEOUT = 180  # only a guard against hangs
STANDALONE = ("--standalone",)
WARM = multiprocessing.get_context("forkserver")
WARM.set_forkserver_preload(["torch.distributed.run", "torchvision", "torch.distributed.nn"])


def command(script, *flags):
    return [str(word) for word in [sys.executable, script, *flags]]


def start(recipe, *flags, patch=None, env=None, cwd=None, cold=False, ranks=2, launcher=STANDALONE):
    """Start a recipe. `patch` is code that each rank runs first, to inject a fault.

    With ranks=None, it runs under plain python. Otherwise torchrun is forked with torch loaded,
    which saves seconds, and so are its ranks, unless they start `cold` as new interpreters.
    """
    script = ROOT / (recipe if recipe.endswith(".py") else f"train_{recipe}.py")
    words = [*[ROOT / "tests/patched.py"] * bool(patch), script, *flags]
    env = os.environ | {"PATCH": patch or "", "PYTHONPATH": str(ROOT)} | (env or {})
    if not ranks:
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
        return subprocess.Popen(command(*words), env=env, cwd=cwd, **output)
    forking = [] if cold else ["--start-method", "fork", "--run-path"]
    options = [*launcher, "--nproc_per_node", ranks, "--monitor-interval", 0.02, *forking]
    return Forked([*options, *words], env, cwd or ".")


class Forked:
    """torchrun in a forked process, with as much of Popen's interface as the tests use."""

    def __init__(self, words, env, cwd):
        self.log = tempfile.NamedTemporaryFile("a+", encoding="utf-8")  # noqa: SIM115
        args = (list(map(str, words)), env, cwd, self.log.name)
        self.process = WARM.Process(target=run_torchrun, args=args)
        self.process.start()
        self.pid, self.terminate = self.process.pid, self.process.terminate

    def poll(self):
        return self.process.exitcode

    def communicate(self, timeout=None):
        self.process.join(timeout)
        self.returncode = self.process.exitcode
        assert self.returncode is not None, "it hangs"
        with self.log:
            return self.log.read(), None


def run_torchrun(words, env, cwd, log):
    os.environ.update(env)
    os.chdir(cwd)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    importlib.import_module("torch.distributed.run").main(words)


def finish(process, succeeds=True):
    """Wait for a launch, and return its output. With succeeds=None, any status will do."""
    try:
        output = process.communicate(timeout=TIMEOUT)[0]
    finally:
        process.terminate()
    assert succeeds in (None, process.returncode == 0), output
    assert not re.search(r"(common|train_\w+)\.py:\d+: (Deprecation|Future)Warning", output), output
    return output


def launch(recipe, *flags, succeeds=True, **options):
    return finish(start(recipe, *flags, **options), succeeds)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def launch_on_two_nodes(recipe, *flags, cwds, succeeds=True, launcher=(), **options):
    port = free_port()
    launcher = ["--nnodes", 2, "--master_addr", "127.0.0.1", "--master_port", port, *launcher]
    nodes = [
        start(recipe, *flags, ranks=1, launcher=[*launcher, "--node_rank", n], cwd=cwd, **options)
        for n, cwd in enumerate(cwds)
    ]
    return [finish(node, succeeds) for node in nodes]


def call(recipe, *flags):
    """Run a recipe in this process, as one rank. A failure raises SystemExit."""
    module = importlib.import_module(f"train_{recipe}")
    try:
        with mock.patch.object(sys, "argv", [module.__file__, *map(str, flags)]):
            common.exit_together(module.main)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def parse(recipe, *flags):
    with mock.patch.object(sys, "argv", [recipe, *map(str, flags)]):
        return importlib.import_module(f"train_{recipe}").parse_flags()


@contextlib.contextmanager
def as_rank(rank, world_size):
    """Pretend to be one of several ranks, for code that does not communicate."""
    with mock.patch.multiple(dist, get_rank=lambda: rank, get_world_size=lambda: world_size):
        yield


@contextlib.contextmanager
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def wait_for(condition, process):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.02)


def rows(out, split=None):
    """Return the rows of metrics.jsonl, without the one field that depends on the clock."""
    found = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    found = [row for row in found if split in (None, row["split"])]
    return [{k: v for k, v in row.items() if k != "examples_per_second"} for row in found]


def losses(out):
    return [row["loss"] for row in rows(out)]


def result(out):
    return json.loads(Path(out, "result.json").read_text())


def predictions(out):
    with Path(out, "predictions.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def checkpoint(out, name="last.pt"):
    return torch.load(Path(out, name), map_location="cpu", weights_only=True)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if path.name != ".lock"}


def assert_same_bits(first, second):
    for name in ("last.pt", "best.pt"):
        one, other = checkpoint(first, name), checkpoint(second, name)
        assert one["step"] == other["step"]
        assert one.get("scaler") == other.get("scaler")
        for key in one.keys() & {"model", "optimizer", "muon", "ema", "losses"}:
            torch.testing.assert_close(one[key], other[key], rtol=0, atol=0)
    assert rows(first) == rows(second)


def write_images(folder, counts, size=16, seed=0):
    """Write a folder for each class. A class has a colour of its own, under heavy noise."""
    rng = np.random.default_rng(seed)
    for name, count in counts.items():
        Path(folder, name).mkdir(parents=True)
        colour = np.random.default_rng(list(name.encode())).uniform(60, 200, 3)
        for index in range(count):
            pixels = (colour + rng.normal(0, 40, (size, size, 3))).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(Path(folder, name, f"{index:03}.png"))


def small_flags(recipe, photos):
    """Flags for a run of 12 steps with an evaluation every 4, at a batch that 3 does not divide."""
    images = ["--dataset", photos, "--image_size", 16, "--batch_size", 14, "--epochs", 3]
    return [
        *("--device", "cpu", "-p", 3),
        *{
            "scratch": [*images, "--width", 32, "--eval_every", 1, "--skip_easy", 0.45],
            # MobileNet has both BatchNorm and dropout.
            "amp": [*images, "--model", "mobilenet_v3_small", "--workers", 0, "--amp", "off"],
            "std": ["--episodes", 5, "--steps", 12, "--eval_every", 4, "--batch_size", 14],
        }[recipe],
    ]
