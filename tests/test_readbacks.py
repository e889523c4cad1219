"""Between reports, a step reads nothing back from the device: on a GPU, that would stall it."""

import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, call
from torch.overrides import TorchFunctionMode

READS = {*"item tolist numpy cpu nonzero __bool__ __float__ __int__ __index__".split()}
ON_THE_HOST = {"training_keys", "__getitem__", "centre", "stop_due"}  # their tensors never leave it


class Readbacks(TorchFunctionMode):
    def __init__(self):
        self.by_step = [0]

    def __torch_function__(self, function, types, args=(), kwargs=None):
        caller = sys._getframe(1).f_code
        file = Path(caller.co_filename)
        ours = file.parent == ROOT or file.name == "grad_scaler.py"
        if ours and function.__name__ in READS and caller.co_name not in ON_THE_HOST:
            self.by_step[-1] += 1
        if function is torch.Tensor.backward:
            self.by_step.append(0)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("recipe", "extra", "reads"),
    [("scratch", [], 0), ("std", [], 0), ("amp", [], 0), ("amp", ["--amp", "fp16"], 1)],
)
def test_a_step_reads_nothing_back_but_the_scalers_one_check(recipe, extra, reads, small):
    with Readbacks() as readbacks:
        call(recipe, *small(recipe), *extra, "-p", 0, "--eval_every", 99)
    *steps, evaluation = readbacks.by_step[-9:]
    assert steps == [reads] * 8 and evaluation > reads
