"""--weights takes other projects' files, and fine-tunes them."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import call, checkpoint, parse, result, rows
from torchvision import models

MODEL = "shufflenet_v2_x0_5"


@pytest.fixture(scope="module")
def state():
    return models.get_model(MODEL).state_dict()


@pytest.fixture
def flags(small):
    return [*small("amp"), "--model", MODEL, "--weights", "theirs.pt", "--out", "run"]


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def doubled(state):
    return {key: 2 * value for key, value in state.items()}


WRAPPERS = {
    "examples": lambda s: {"epoch": 3, "best": torch.ones(()), "state_dict": under("module.", s)},
    "references": lambda s: {"net": s, "args": argparse.Namespace(lr=0.1, data=Path("data"))},
    "lightning": lambda s: {"state_dict": under("model.", s) | {"loss.weight": torch.ones(3)}},
    "compiled": lambda s: {"acc": np.float64(0.9), "a": {"b": under("_orig_mod.module.", s)}},
    "ema": lambda s: {"model": s, "ema": doubled(s)},
    "teacher": lambda s: {"teacher": dict(list(s.items())[:9]), "student": s},
    "headless": lambda s: {key: value for key, value in s.items() if "fc." not in key},
    "old": lambda s: {key: value for key, value in s.items() if "num_batches" not in key},
}


def assert_backbone_is(state):
    saved = checkpoint("run")["model"]
    assert all(torch.equal(saved[key], value) for key, value in state.items() if "fc." not in key)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_weights_are_found_and_a_frozen_backbone_keeps_them(wrapper, state, flags, capsys):
    torch.save(WRAPPERS[wrapper](state), "theirs.pt")
    call("amp", *flags, "--freeze_backbone", "--stop_after", 1)
    assert_backbone_is(state)
    assert len(checkpoint("run")["optimizer"]) == 2  # the head's weight and bias
    assert "; the head, fc, starts fresh" in capsys.readouterr().out


def test_safetensors_is_an_optional_extra(state, flags, refusal, monkeypatch):
    pytest.importorskip("safetensors.torch").save_file(state, "theirs.safetensors")
    flags += ["--weights", "theirs.safetensors", "--freeze_backbone", "--stop_after", 1]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "safetensors.torch", None)
        assert "pip install safetensors" in refusal("amp", *flags)
    call("amp", *flags)
    assert_backbone_is(state)


def test_a_model_that_versions_its_state_dict_loads(flags):
    torch.save(models.mnasnet0_5().state_dict(), "theirs.pt")
    call("amp", *flags, "--model", "mnasnet0_5", "--stop_after", 1)
    assert checkpoint("run")["step"] == 1


def test_a_backbone_may_lack_a_head_of_several_layers(flags, capsys):
    torch.save(under("features.", models.mobilenet_v3_small().features.state_dict()), "theirs.pt")
    call("amp", *flags, "--model", "mobilenet_v3_small", "--stop_after", 1)
    assert "the head, classifier, starts fresh" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda s: {k: v for k, v in s.items() if "stage3.1." not in k},
            "stage3.1.branch2.0.weight",
        ),
        (lambda s: s | {"stage5.weight": torch.ones(2)}, "stage5.weight is (2,) there"),
        (lambda s: s | {"conv5.1.bias": torch.ones(2)}, "(2,) there and (1024,) here"),
        (lambda s: {"epoch": 3}, "do not fit"),
        (lambda s: models.get_model(MODEL), "torch.save(model.state_dict(), FILE)"),
    ],
    ids=["missing", "extra", "shape", "none", "pickled"],
)
def test_what_fits_only_in_part_is_refused(change, cause, state, flags, refusal):
    torch.save(change(state), "theirs.pt")
    assert cause in refusal("amp", *flags)


def test_a_fresh_head_is_never_scored(state, flags, refusal):
    torch.save(WRAPPERS["headless"](state), "theirs.pt")
    assert "their head is not for" in refusal("amp", *flags, "--eval_only")


def test_weights_bring_their_model_and_size(classifier, unbroken, photos):
    weights = ["--weights", unbroken(classifier) / "last.pt"]
    call(classifier, *weights, "--dataset", photos, "--stop_after", 1, "--out", "run")
    assert rows("run")[0]["loss"] == pytest.approx(result(unbroken(classifier))["loss"], rel=0.02)


def test_pretrained_weights_get_their_own_crop_size():
    flags = ["--dataset", "photos", "--model", "efficientnet_b3", "--pretrained"]
    assert parse("amp", *flags).image_size == 300
    assert parse("amp", *flags, "--image_size", 96).image_size == 96


def test_a_frozen_backbone_needs_weights(refusal):
    assert "--freeze_backbone needs" in refusal("amp", "--freeze_backbone")


@pytest.mark.parametrize("frozen", ["--freeze_bn", "--freeze_backbone"])
def test_a_resume_may_thaw_what_was_frozen(frozen, small, unbroken):
    flags = [*small("amp"), "--optimizer", "SGD"]
    weights = ["--weights", unbroken("amp") / "last.pt"]
    call("amp", *flags, *weights, frozen, "--stop_after", 2, "--out", "frozen")
    call("amp", *flags, "--resume", "frozen/last.pt", "--out", "thawed")
    assert len(checkpoint("thawed")["optimizer"]) == len(checkpoint(unbroken("amp"))["optimizer"])
    assert "--freeze" not in Path("thawed/args.txt").read_text()


def test_fine_tuning_has_defaults_of_its_own_unless_a_rate_is_given(unbroken, photos):
    flags = ["--weights", unbroken("amp") / "last.pt", "--dataset", photos, "--stop_after", 1]
    call("amp", *flags, "--out", "default")
    call("amp", *flags, "--lr", 0.02, "--out", "given")
    default, given = (parse("amp", f"@{out}/args.txt") for out in ("default", "given"))
    assert (default.optimizer, default.lr, default.head_lr) == ("AdamW", 1e-4, 5e-3)
    assert (given.optimizer, given.head_lr) == ("SGD", None)
    before, after = (checkpoint(out)["model"] for out in (unbroken("amp"), "default"))
    for key, rate in [("features.12.1.bias", 1e-4), ("classifier.3.bias", 5e-3)]:
        moved = (after[key] - before[key]).abs().max().item()  # AdamW's first step is its rate
        assert moved == pytest.approx(rate, rel=0.05)
