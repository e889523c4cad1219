"""Runs and checkpoints that commit 09ef280 wrote. The figures are those that it went on to."""

import shutil

import patched
import pytest
import torch
from support import ROOT, call, checkpoint, result, rows
from torchvision import models

STORED = ROOT / "tests/format1"


@pytest.fixture(autouse=True)
def tiny_model(monkeypatch):
    monkeypatch.setattr(models._api, "BUILTIN_MODELS", dict(models._api.BUILTIN_MODELS))
    patched.register_tiny_model("fp16")


@pytest.mark.parametrize(
    ("recipe", "name", "loss", "tolerance"),
    [
        ("scratch", "scratch", 1.1539, 0.01),
        ("scratch", "muon", 1.099, 0.03),
        ("amp", "amp", 0.8538, 0.03),  # its crops are other draws
        ("std", "std", 0.50538, 0.01),
    ],
)
def test_a_stored_run_of_format_1_goes_on(recipe, name, loss, tolerance):
    shutil.copytree(STORED / name, "run")
    earlier = rows("run")
    call(recipe, "@run/args.txt", "--out", "run", "--device", "cpu")
    assert rows("run")[: len(earlier)] == earlier
    assert result("run")["loss"] == pytest.approx(loss, rel=tolerance)


@pytest.mark.parametrize(("recipe", "name"), [("scratch", "muon"), ("amp", "amp")])
def test_a_checkpoint_of_format_1_repeats_its_logged_figure(recipe, name):
    flags = [f"@{STORED / name}/args.txt", "--eval_only", "--weights", STORED / name / "best.pt"]
    call(recipe, *flags, "--out", "run", "--device", "cpu")
    (logged,) = rows(STORED / name, "eval")
    assert result("run")["top1"] == logged["top1"]
    assert result("run")["loss"] == pytest.approx(logged["loss"], rel=1e-3)


def test_muons_state_and_the_unreported_sums_carry_over(monkeypatch):
    shutil.copytree(STORED / "muon", "run")
    monkeypatch.setattr("common.StopVote.stop_due", lambda _: True)  # so it saves what it loaded
    call("scratch", "@run/args.txt", "--out", "run", "--device", "cpu")
    old, new = checkpoint(STORED / "muon"), checkpoint("run")
    assert (new["format"], new["step"]) == (2, 11)
    assert list(new["meter"].values()) == old["progress"]["unreported"]
    states = [state for _, state in sorted(old["optimizer"].items())]
    for key, field in [("muon", "momentum"), ("optimizer", "exp_avg")]:
        found = [state[field] for _, state in sorted(new[key].items())]
        expected = [state[field] for state in states if field in state]
        assert len(found) >= 8
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
