"""A model that a user puts in build_model gets a plain recipe, and is left as it is."""

import pytest
import torch
from support import call, checkpoint, parse, result
from torch import nn


class Mine(nn.Module):
    """It needs full-size images in the ordinary layout, and has a convolution that starts at 0."""

    def __init__(self, classes):
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 4, stride=4)
        self.branch = nn.Conv2d(32, 32, 3, padding=1, bias=False)
        self.head = nn.Linear(32 * 4 * 4, classes)
        nn.init.zeros_(self.branch.weight)

    def forward(self, x):
        assert type(self.branch) is nn.Conv2d
        x = self.stem(x).relu()
        return self.head((x + self.branch(x)).view(len(x), -1))


@pytest.fixture
def flags(classifier, photos, monkeypatch):
    monkeypatch.setattr(f"train_{classifier}.build_model", lambda args, classes, *_: Mine(classes))
    return [
        "--dataset",
        photos,
        "--image_size",
        16,
        "--batch_size",
        10,
        "--epochs",
        12,
        "--out",
        "run",
    ]


def test_it_gets_adamw_at_full_size_and_no_surgery(classifier, flags):
    call(classifier, *flags)
    args = parse(classifier, "@run/args.txt")
    assert (args.optimizer.lower(), args.label_smoothing) == ("adamw", 0)
    assert result("run")["top1"] >= 90


@pytest.mark.parametrize("classifier", ["scratch"])
def test_muon_takes_a_convolution_that_starts_at_zero(flags):
    call("scratch", *flags, "--optimizer", "muon")
    assert torch.linalg.norm(checkpoint("run")["model"]["branch.weight"]) > 0
