"""train_scratch.py's data, models and optimizer."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from support import as_rank, call, checkpoint, launch, parse, result, rows, write_images

import train_scratch


def test_with_no_flags_it_learns_shapes_that_a_linear_model_cannot():
    launch("scratch", "--out", "run")
    assert result("run")["top1"] >= 90

    def flatten(samples):
        images, labels = zip(*samples, strict=True)
        return np.reshape(images, (len(labels), -1)) / 255 - 0.5, np.array(labels)

    (x, y), (test_x, test_y) = map(flatten, train_scratch.list_data(parse("scratch"), {})[:2])
    ridge = np.linalg.solve(x.T @ x + 10 * np.eye(x.shape[1]), x.T @ np.eye(6)[y])
    assert ((test_x @ ridge).argmax(1) == test_y).mean() < 0.5


def test_the_default_recipe_learns_fewer_images_than_one_batch():
    write_images("set/train", {"ant": 12, "bee": 3})
    write_images("set/val", {"ant": 10, "bee": 10}, seed=1)
    flags = ["--image_size", 16, "--width", 32, "--eval_every", 100, "--tta"]
    call("scratch", "--dataset", "set", *flags, "--out", "run")
    assert result("run")["step"] == 100
    assert min(result("run")["top1"], result("run")["top1_tta"]) >= 90


@pytest.mark.parametrize(
    ("name", "count"), [("wrn40_2", 2_243_546), ("wrn16_1", 175_066), ("resnet18", 11_173_962)]
)
def test_parameter_counts(name, count):
    model = train_scratch.build_model(parse("scratch", "--model", name), 10, None)
    assert sum(weight.numel() for weight in model.parameters()) == count


def test_other_models_default_to_the_classic_recipe(photos):
    flags = ["--model", "wrn10_1", "--stop_after", 3, "--lr_decay_milestones", "1,2", "-p", 1]
    call("scratch", "--dataset", photos, *flags, "--out", "run")
    args = parse("scratch", "@run/args.txt")
    assert (args.epochs, args.optimizer, args.wd, args.shift) == (200, "sgd", 5e-5, 4)
    assert [row["lr"] for row in rows("run", "train")] == pytest.approx([0.1, 0.01, 0.001])


def test_statistics_come_from_the_training_images(unbroken, photos):
    images = [train_scratch.open_image(str(path), 16) for path in photos.glob("train/*/*")]
    pixels = np.reshape(images, (-1, 3)) / 255
    assert checkpoint(unbroken("scratch"))["mean"] == pytest.approx(pixels.mean(0))
    assert checkpoint(unbroken("scratch"))["std"] == pytest.approx(pixels.std(0))


@pytest.mark.parametrize("no_flip", [False, True])
def test_augmentation_is_a_reflected_shift_and_a_flip_on_alternate_epochs(no_flip):
    flags = [
        "--image_size",
        16,
        "--shift",
        2,
        "--batch_size",
        20,
        "--start_scale",
        1,
        "--skip_easy",
        0,
    ]
    args = parse("scratch", *flags, *["--no_flip"] * no_flip)
    images = torch.randint(256, (20, 3, 16, 16), dtype=torch.uint8)
    train = train_scratch.Split(images, torch.arange(20))
    data = SimpleNamespace(
        train=train, losses=torch.zeros(20), mean=torch.zeros(3), normalise=lambda images: images
    )
    padded = torch.from_numpy(np.pad(images, [(0, 0), (0, 0), (2, 2), (2, 2)], "reflect"))
    corners = np.ndindex(5, 5)
    crops = torch.stack([padded[..., y : y + 16, x : x + 16] for y, x in corners], dim=1)
    flipped, shifts = torch.zeros(20), set()
    with as_rank(0, 1):
        for step in (1, 2):
            _, *batch = train_scratch.my_share_of_batch(data, step, 0, args)
            for image, index in zip(*batch, strict=True):
                views = torch.stack([crops[index], crops[index].flip(3)])
                ((flip, shift),) = (views == image).flatten(2).all(2).nonzero().tolist()
                flipped[index] += flip
                shifts.add(shift)
    assert flipped.tolist() == [0 if no_flip else 1] * 20
    assert len(shifts) > 10


def test_tta_averages_each_image_with_its_mirror(small, monkeypatch):
    """The model leans weakly to the wrong class, and on a mirror image strongly to the right."""

    class Sides(torch.nn.Linear):
        def forward(self, x):
            left_is_bright = x[..., 0].mean((1, 2)) > x[..., -1].mean((1, 2))
            logits = torch.where(
                left_is_bright[:, None], torch.tensor([0, 1]), torch.tensor([9, 0])
            )
            return logits + 0 * super().forward(x[:, 0, 0])

    write_images("set/train", {"ant": 7, "bee": 7})
    Path("set/val/ant").mkdir(parents=True)
    Image.linear_gradient("L").rotate(-90).save("set/val/ant/bright_left.png")
    monkeypatch.setattr(train_scratch, "build_model", lambda *_: Sides(16, 2))
    call("scratch", *small("scratch"), "--dataset", "set", "--tta", "--out", "run")
    assert (result("run")["top1"], result("run")["top1_tta"]) == (0, 100)


def test_orthogonalise_equals_the_textbook_iteration():
    matrix = torch.randn(24, 100, generator=torch.Generator().manual_seed(0))
    expected = matrix / matrix.norm()
    for _ in range(3):
        gram = expected @ expected.T
        expected = 3.4445 * expected + (-4.775 * gram + 2.0315 * gram @ gram) @ expected
    torch.testing.assert_close(train_scratch.orthogonalise(matrix, torch.float32), expected)
    assert (train_scratch.orthogonalise(matrix, torch.bfloat16) - expected).norm() < 0.05 * 24**0.5


@pytest.mark.parametrize("size", range(1, 17))
def test_winograd_gives_the_plain_convolution_and_its_gradients(size):
    torch.manual_seed(size)
    conv = train_scratch.conv3x3(32, 5)
    x, gradient = torch.randn(3, 32, size, size, requires_grad=True), torch.randn(3, 5, size, size)

    def both_passes():
        output = conv(x)
        return output, *torch.autograd.grad(output, [x, conv.weight], gradient)

    plain = both_passes()
    train_scratch.use_winograd(conv)
    for found, expected in zip(both_passes(), plain, strict=True):
        assert 0 < (found - expected).norm() < 2e-4 * expected.norm()
    assert torch.equal(conv(x.detach()), plain[0])  # as in evaluation


@pytest.mark.parametrize(
    "options",
    [
        *({"kernel_size": 5}, {"stride": 2}, {"padding": 0}, {"dilation": 2}),
        *({"groups": 2}, {"bias": True}, {"padding_mode": "reflect"}),
    ],
    ids=str,
)
def test_winograd_leaves_other_convolutions_alone(options):
    conv = torch.nn.Conv2d(32, 32, **{"kernel_size": 3, "padding": 1, "bias": False} | options)
    x = torch.randn(2, 32, 8, 8, requires_grad=True)
    expected = conv(x)
    train_scratch.use_winograd(conv)
    assert torch.equal(conv(x), expected)


def test_compile_trains_and_saves_bare_names(classifier, small, unbroken):
    # This back end traces as the real one does, but needs no C++ compiler.
    patch = """import functools
def eager(graph, inputs):
    return lambda *args: print("a compiled graph ran") or graph(*args)
torch.compile = functools.partial(torch.compile, backend=eager)"""
    output = launch(classifier, *small(classifier), "--compile", "--out", "run", patch=patch)
    assert output.count("a compiled graph ran") >= 2 * 12
    expected = checkpoint(unbroken(classifier))["model"]
    torch.testing.assert_close(checkpoint("run")["model"], expected)


@pytest.mark.parametrize("size", range(2, 9))
def test_winograd_in_bf16_is_about_as_exact_as_the_plain_kernel(size):
    torch.manual_seed(size)
    conv = train_scratch.conv3x3(64, 16)
    x, gradient = torch.randn(4, 64, size, size, requires_grad=True), torch.randn(4, 16, size, size)

    def both_passes(bf16):
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            output = conv(x).float()
        return output, *torch.autograd.grad(output, [x, conv.weight], gradient)

    exact, plain = both_passes(bf16=False), both_passes(bf16=True)
    train_scratch.use_winograd(conv)
    for found, expected, kernel in zip(both_passes(bf16=True), exact, plain, strict=True):
        assert (found - expected).norm() < 0.01 * expected.norm()
        assert not torch.equal(found, kernel)


def test_a_batch_is_the_hardest_images_and_some_others_in_the_order_drawn():
    rng = np.random.default_rng(0)
    for count, extra in rng.integers([4, 0], [60, 60], (100, 2)).tolist():
        drawn, losses = torch.tensor(rng.permutation(200))[: count + extra], torch.randn(200)
        batch = train_scratch.mostly_hardest(drawn, losses, count).tolist()
        hardest = sorted(drawn.tolist(), key=lambda image: -losses[image])[: count * 3 // 4]
        others = [image for image in drawn.tolist() if image not in hardest]
        kept = {*hardest, *others[: count - len(hardest)]}
        assert batch == [image for image in drawn.tolist() if image in kept]


@pytest.mark.parametrize(("name", "cuts"), [("scratch", [6, 8, 9]), ("amp", [5, 9])])
@pytest.mark.parametrize("format_1", [False, True])
def test_default_milestones_follow_the_epochs(name, cuts, format_1, small):
    flags = [*small(name), "--scheduler", "multistep", "--batch_size", 60, "--lr", 0.01]
    call(name, *flags, "--epochs", 200, "--stop_after", 1, "--out", "long")
    if format_1:  # which wrote them into args.txt
        with open("long/args.txt", "a") as file:
            print("--lr_decay_milestones", "15,25" if name == "amp" else "120,150,180", file=file)
    call(name, "@long/args.txt", "--epochs", 10, "-p", 1, "--eval_every", 10, "--out", "short")
    expected = [0.01 * 0.1 ** sum(epoch >= cut for cut in cuts) for epoch in range(10)]
    assert [row["lr"] for row in rows("short", "train")] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("examples", "flags", "skipped", "sizes", "steps"),
    [
        (50_000, [], 0.45, [17, 24, 32], 1100),
        (50_000, ["--sync_bn"], 0, [17, 24, 32], 1100),
        (10_000, [], 0, [24, 32, 32], 360),
        (2000, [], 0, [24, 32, 32], 160),
        (60, [], 0, [24, 32, 32], 100),
    ],
)
def test_only_a_large_set_is_skipped_through(examples, flags, skipped, sizes, steps):
    args = parse("scratch", "--dataset", "cifar10", *flags)
    with as_rank(0, 1):
        model = train_scratch.FastNet(10, 16, torch.randn(4, 3, 16, 16))
        train_scratch.fill_in_recipe(args, model, examples)
    assert args.skip_easy == skipped
    assert [train_scratch.size_at(progress, args) for progress in (0, 0.5, 0.9)] == sizes
    assert args.epochs * (examples // args.batch_size) == steps
