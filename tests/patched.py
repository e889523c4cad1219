"""Run the code in $PATCH, and then a real recipe: patched.py RECIPE FLAGS..."""

import atexit
import gc
import os
import runpy
import signal
import sys

import torch
from torch import nn

import common

rank = int(os.getenv("RANK", "0"))
first_attempt = os.getenv("TORCHELASTIC_RESTART_COUNT", "0") == "0"
state = {}  # what the recipe saves


def before(owner, name, action):
    """Call action with the arguments of every call to owner.name, just before that call."""
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        action(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


def after_each_step(action):
    """Call action with the step's number, once the optimizer has stepped or skipped."""
    steps = []

    def restore(run, restored):
        steps.append(run.checkpoint.get("step", 0))
        state.update(restored)

    def count(optimizer):
        if type(optimizer).__name__ != "Muon":  # which has a second optimizer beside it
            steps.append(steps[-1] + 1)
            action(steps[-1])

    before(common.RunDirectory, "restore", restore)
    before(torch.optim.Optimizer, "zero_grad", count)


def at_step(step, on_rank, action):
    after_each_step(lambda number: number == step and rank == on_rank and action())


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def vote_at_every_chance():
    """A test's run can be over within the second that may pass between two votes."""
    before(common.StopVote, "stop_due", lambda vote: setattr(vote, "calls_left", 1))


def count_gloo_threads_at_exit():
    gc.disable()  # or a lucky collection would hide a cycle

    init_process_group = torch.distributed.init_process_group

    def threads():
        return set(os.listdir("/proc/self/task"))

    def init_and_watch(*args, **kwargs):
        earlier = threads()
        init_process_group(*args, **kwargs)
        started = threads() - earlier
        assert started
        atexit.register(lambda: print(f"gloo threads left: {len(started & threads())}"))

    torch.distributed.init_process_group = init_and_watch


def overflow_at(steps, on_rank):
    """Feed one rank images that overflow fp16 in the forward pass, at these steps."""
    done = [0]
    after_each_step(done.append)

    def spoil(network, images):
        if network.training and rank == on_rank and done[-1] + 1 in steps:
            images.mul_(1e6)

    before(torch.nn.parallel.DistributedDataParallel, "forward", spoil)


def register_tiny_model(precision):
    """Add --model tiny, which is quick even in an emulated type, and checks that it gets one."""
    from torchvision import models

    def check(layer, inputs, output):
        expected = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
        assert output.dtype == expected or not layer.training

    def tiny(num_classes):
        layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
        layers[0].register_forward_hook(check)
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, num_classes))

    tiny.__module__ = models.resnet18.__module__  # which marks it as a classifier
    models._api.register_model()(tiny)


if __name__ == "__main__":
    if os.getpgrp() != os.getpid():  # as torchrun does, unless it forks: tests signal the group
        os.setsid()
    exec(os.environ["PATCH"])
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
