"""train_amp.py's precision, loss, input pipeline and fine-tuning."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_same_bits,
    call,
    checkpoint,
    launch,
    parse,
    result,
    rows,
    write_images,
)
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torchvision.transforms import v2

import common
import train_amp


def batches_of(samples, size, *flags):
    return train_amp.Batches(samples, parse("amp", "--image_size", size, *flags))


def test_with_no_flags_it_learns_the_built_in_set():
    assert "precision: " in launch("amp", "--out", "run")
    assert result("run")["top1"] >= 80  # chance is 25


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_trains(precision, small):
    flags = ["--model", "tiny", "--amp", precision, "--epochs", 8, "--lr", 0.1, "--out", "run"]
    launch("amp", *small("amp"), *flags, patch=f"register_tiny_model('{precision}')")
    assert result("run")["top1"] >= 90
    assert bool(checkpoint("run")["scaler"]) == (precision == "fp16")


def test_an_overflow_on_one_rank_skips_the_step_on_all(small):
    flags = [*small("amp"), "--amp", "fp16", "-p", 1, "--out", "run"]
    # A low first scale leaves the forced overflows as the only ones.
    patch = """import functools
torch.GradScaler = functools.partial(torch.GradScaler, init_scale=2.0)
overflow_at({1, 3}, on_rank=1)
def keep(step):
    saved = {key: common.state_of(state[key]) for key in ("model", "optimizer", "scaler")}
    torch.save(saved, f"rank{rank}_step{step}.pt")
after_each_step(keep)"""
    launch("amp", *flags, "--stop_after", 4, patch=patch)
    assert [row["count"] for row in rows("run", "train")] == [0, 14, 0, 14]
    for rank in (0, 1):
        states = [checkpoint(".", f"rank{rank}_step{step}.pt") for step in (1, 2, 3, 4)]
        assert [state["scaler"]["scale"] for state in states] == [1, 1, 0.5, 0.5]
        assert all(map(common.all_finite, states))
        assert not states[0]["optimizer"]
        for key in ("model", "optimizer"):
            torch.testing.assert_close(states[1][key], states[2][key], rtol=0, atol=0)
        torch.testing.assert_close(states[3]["optimizer"], checkpoint("run")["optimizer"])


def test_an_overflow_at_every_scale_stops_the_run(small):
    flags = [*small("amp"), "--amp", "fp16", "--epochs", 100, "--eval_every", 100]
    output = launch("amp", *flags, patch="overflow_at(range(999), 0)", ranks=1, succeeds=False)
    assert "NaN or infinite at any scale" in output


def test_a_checkpoint_without_a_scaler_resumes_in_fp16(small, unbroken):
    flags = ["--resume", unbroken("amp") / "last.pt", "--epochs", 4, "--amp", "fp16"]
    call("amp", *small("amp"), *flags, "--out", "run")
    assert checkpoint("run")["scaler"]["scale"] > 0


@pytest.mark.parametrize("size", [16, 72])
def test_workers_do_not_change_the_bits(size, small):
    for workers in (0, 2):
        call("amp", *small("amp"), "--image_size", size, "--workers", workers, "--out", workers)
    assert_same_bits("0", "2")


def test_workers_can_be_spawned(small):
    patch = "torch.multiprocessing.set_start_method('spawn')"
    flags = [*small("amp"), "--eval_every", 3]  # each evaluation spawns its own
    launch("amp", *flags, "--workers", 1, "--out", "spawned", patch=patch, ranks=None)
    call("amp", *flags, "--out", "plain")
    assert_same_bits("spawned", "plain")


def test_a_resume_decodes_only_what_is_left(small, monkeypatch):
    call("amp", *small("amp"), "--out", "run", "--stop_after", 11)
    opened, open_image = [], train_amp.open_image
    monkeypatch.setattr(train_amp, "open_image", lambda *a: opened.append(a) or open_image(*a))
    call("amp", *small("amp"), "--out", "run")
    assert len(opened) == 14 + 101


@pytest.mark.parametrize("size", [16, 72])
def test_augmentation_varies_by_epoch_and_evaluation_does_not(size, photos):
    samples = train_amp.list_images(photos / "train", ["ant", "bee", "cat"])
    batches, reseeded = batches_of(samples, size), batches_of(samples, size, "--seed", 1)
    assert torch.equal(batches[0, [3, 5]][0][1], batches[0, [5]][0][0])
    assert not torch.equal(batches[0, [3, 5]][0], batches[1, [3, 5]][0])
    assert torch.equal(batches[None, [3, 5]][0], reseeded[None, [3, 5]][0])


def test_shifts_and_flips_take_every_value():
    pixels = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    padded = np.pad(pixels, [(2, 2), (2, 2), (0, 0)], "reflect")
    shifted = [padded[top : top + 16, left : left + 16] for top, left in np.ndindex(5, 5)]
    expected = {view.tobytes() for crop in shifted for view in (crop, crop[:, ::-1])}
    images, *_ = batches_of([(pixels, 0)] * 500, 16)[0, range(500)]
    assert {image.permute(1, 2, 0).numpy().tobytes() for image in images} == expected


def test_crops_stay_inside_the_photo_and_reach_its_edges():
    """Red is the column and green the row. Blue is full, so padding would show as darker."""
    rows, columns = np.mgrid[:150, :200]
    pixels = np.uint8(np.dstack([columns, rows, np.full_like(rows, 255)]))
    images, *_ = batches_of([(pixels, 0)] * 300, 224)[0, range(300)]
    low, high = images.amin((2, 3)).int(), images.amax((2, 3)).int()
    assert low.amin(0).tolist() == [0, 0, 255] and high.amax(0).tolist() == [199, 149, 255]
    width, height, _ = (high - low + 1).T
    assert 0.24 < (width * height).min() / (200 * 150) < 0.27
    assert 0.73 < (width / height).min() < 0.78 and 1.3 < (width / height).max() < 1.36


@pytest.mark.parametrize("classes", [["dog", "elk"], ["dog", "elk", "fox"]])
def test_weights_for_other_classes_get_a_new_head(classes, small, unbroken):
    write_images("set", dict.fromkeys(classes, 10))
    flags = ["--weights", unbroken("amp") / "last.pt", "--lr", 0, "--freeze_bn", "--seed", 1]
    call("amp", *small("amp"), *flags, "--dataset", "set", "--out", "run")
    old, new = checkpoint(unbroken("amp"))["model"], checkpoint("run")["model"]
    changed = {key for key in old if not torch.equal(old[key], new[key])}
    assert changed == {"classifier.3.weight", "classifier.3.bias"}


@pytest.mark.parametrize(("size", "kernel"), [(32, 3), (96, 7)])
def test_resnets_get_a_small_stem_on_small_images(size, kernel, small):
    flags = ["--model", "resnet18", "--image_size", size, "--stop_after", 1, "--out", "run"]
    call("amp", *small("amp"), *flags)
    assert checkpoint("run")["model"]["conv1.weight"].shape[2:] == (kernel, kernel)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model inception_v3", "inception_v3 has auxiliary heads"),
        ("--model vit_b_32", "vit_b_32 does not take --image_size 16"),
        ("--model fcn_resnet50", "fcn_resnet50 is not one of torchvision's classifiers"),
        ("--sync_bn", "--sync_bn needs GPUs"),
        ("--accum 8", "too small"),
    ],
)
def test_what_does_not_fit_is_refused(flags, cause, small, refusal):
    assert cause in refusal("amp", *small("amp"), *flags.split())


@pytest.mark.parametrize("name", train_amp.OPTIMIZERS)
def test_every_optimizer_resumes_exactly(name, small):
    flags = [*small("amp"), "--model", "squeezenet1_1", "--image_size", 20, "--epochs", 1]
    call("amp", *flags, "--optimizer", name, "--out", "unbroken")
    for _ in range(2):
        call("amp", *flags, "--optimizer", name, "--out", "resumed", "--stop_after", 2)
    assert_same_bits("unbroken", "resumed")


def test_losses():
    logits, labels = torch.tensor([[1.0, -2, 0.5], [0, 3, 1]]), torch.tensor([2, 0])
    ce = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=0.3)
    targets = torch.tensor([[0.1, 0.1, 0.8], [0.8, 0.1, 0.1]])
    bce = F.binary_cross_entropy(logits.sigmoid(), targets, reduction="sum")
    for name, expected in {"ce": ce, "bce": bce / 2, "ce+bce": ce + bce / 2}.items():
        args = parse("amp", "--loss", name, "--bce_weight", 0.5, "--label_smoothing", 0.3)
        torch.testing.assert_close(train_amp.summed_loss(logits, labels, args), expected)


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("constant", [0.1, 1, 1]),
        ("multistep", [0.1, 0.1, 0.01]),
        ("cosine", [0.1, 0.5, (1 - math.sqrt(0.5)) / 2]),
    ],
)
def test_schedules(name, rates):
    args = parse(
        "amp", "--scheduler", name, "--lr", 1, "--epochs", 4, "--lr_decay_milestones", "2,3"
    )
    optimizer = torch.optim.SGD([torch.zeros(1)])
    for step, rate in zip((1, 21, 31), rates, strict=True):
        assert train_amp.set_learning_rate(optimizer, step, 10, args) == pytest.approx(rate)
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rate)


def test_clipping_applies_to_the_unscaled_gradients(small):
    flags = ["--amp", "fp16", "--clip_grad", 0.01, "--wd", 0, "--stop_after", 1, "--out", "run"]
    patch = (
        "import functools; torch.GradScaler = functools.partial(torch.GradScaler, init_scale=8.)"
    )
    launch("amp", *small("amp"), *flags, patch=patch, ranks=1)
    # After one step, the momentum is the clipped gradient.
    momenta = [
        state["momentum_buffer"].flatten() for state in checkpoint("run")["optimizer"].values()
    ]
    assert torch.cat(momenta).double().norm().item() == pytest.approx(0.01, rel=1e-3)


def test_accumulation_exchanges_gradients_once_a_step(small, monkeypatch):
    exchanges, wrap_in_ddp = [], train_amp.wrap_in_ddp

    def count(_, bucket):
        exchanges.append(bucket.is_last())
        return allreduce_hook(None, bucket)

    def wrap_and_count(*args):
        network = wrap_in_ddp(*args)
        network.register_comm_hook(None, count)
        return network

    monkeypatch.setattr(train_amp, "wrap_in_ddp", wrap_and_count)
    call("amp", *small("amp"), "--accum", 3, "--stop_after", 2)
    assert sum(exchanges) == 2


@pytest.mark.parametrize("size", [16, 72])
def test_no_flip_keeps_left_and_right(size):
    pixels = np.uint8(np.broadcast_to(np.arange(0, 256, 2)[:, None], (128, 128, 3)))
    images, *_ = batches_of([(pixels, 0)] * 50, size, "--no_flip")[0, range(50)]
    assert (images[..., size // 4] < images[..., -size // 4]).all()


def test_a_dataset_that_draws_is_keyed_by_sample():
    class Noise:
        def __getitem__(self, index):
            return torch.randint(256, (16, 16, 3), dtype=torch.uint8), 0

    batches = batches_of(Noise(), 16)
    images, *_ = batches[0, range(40)]  # more than are decoded together
    assert torch.equal(images[35], batches[0, [35]][0][0])
    assert len(images.unique(dim=0)) == 40


def test_a_large_png_is_shrunk_before_it_waits_for_augmentation():
    write_images("set", {"ant": 1}, size=500)
    pixels, _ = batches_of([], 72).decode("set/ant/000.png", 0, training=True)
    assert pixels.shape == (3, 125, 125)


@pytest.mark.parametrize("shape", [(3, 90, 120), (3, 120, 60), (3, 10, 200)])
def test_crops_are_spread_as_torchvisions_are(shape):
    def quartiles(kind):
        torch.manual_seed(0)
        crop, image = kind(64, scale=(0.25, 1)), torch.empty(shape, dtype=torch.uint8)
        draws = [crop.make_params([image]) for _ in range(1500)]
        boxes = np.array([[d["top"], d["left"], d["height"], d["width"]] for d in draws])
        assert (boxes >= 0).all() and (boxes[:, :2] + boxes[:, 2:] <= shape[1:]).all()
        return np.quantile(boxes, [0.25, 0.5, 0.75], axis=0)

    ours, stock = quartiles(train_amp.RandomResizedCrop), quartiles(v2.RandomResizedCrop)
    np.testing.assert_allclose(ours, stock, atol=3)
