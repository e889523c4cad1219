"""The GPU paths: `pytest -m gpu`. On a machine with one GPU, two ranks share it over gloo."""

import functools

import pytest
import support
import torch
from support import assert_same_bits, result

pytestmark = pytest.mark.gpu
launch = functools.partial(support.launch, cold=True)  # CUDA cannot start in a forked rank


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_defaults_learn(recipe, ranks):
    output = launch(recipe, "--device", "cuda", "--out", "run", ranks=ranks)
    assert ("nccl" if ranks <= torch.cuda.device_count() else "share GPUs over gloo") in output
    assert result("run")["loss"] < 0.001 if recipe == "std" else result("run")["top1"] > 80


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("scratch", "--compile"),
        ("scratch", "--sync_bn"),
        ("amp", "--amp bf16 --compile"),
        ("amp", "--amp fp16 --accum 2 --clip_grad 5 --sync_bn"),
        ("std", "--episodes 1 --norm batch"),
        ("std", "--episodes 512"),
    ],
)
def test_the_options_learn(recipe, flags):
    launch(recipe, *flags.split(), "--device", "cuda", "--out", "run")
    assert result("run")["loss"] < 0.05 if recipe == "std" else result("run")["top1"] > 70


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_deterministic_resume_gives_the_same_bits(recipe, ranks, small):
    flags = [*small(recipe), "--device", "cuda", "--deterministic"]
    launch(recipe, *flags, "--out", "unbroken", ranks=ranks)
    for _ in range(2):
        launch(recipe, *flags, "--out", "resumed", "--stop_after", 7, ranks=ranks)
    assert_same_bits("unbroken", "resumed")
