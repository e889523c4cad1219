"""train_std.py's episodes, stacked models and .npz input."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_same_bits, call, checkpoint, launch, parse, result, rows

import train_std


def arrays(examples=300):
    rng = np.random.default_rng(0)
    x = rng.integers(256, size=(examples, 2, 2), dtype=np.uint8)
    return {"x": x, "y": 1e6 + 50 * x.sum((1, 2)), "task": np.arange(examples) % 10}


def test_with_no_flags_it_fits_sines():
    launch("std", "--out", "run")
    found = result("run")
    assert found["loss"] == pytest.approx(np.mean(found["episode_losses"]))
    assert found["standard_error"] == pytest.approx(np.std(found["episode_losses"], ddof=1) / 4)
    assert found["loss"] < 0.001


def test_predicting_zero_scores_the_published_figure():
    _, y = train_std.Sines().draw(np.random.default_rng(0), tasks=2000, shots=5)
    assert np.mean(y**2) == pytest.approx(0.54, abs=0.01)


@pytest.mark.parametrize("norm", ["none", "batch"])
def test_an_episode_scores_the_same_alone_and_in_a_stack(norm, small):
    for episodes in (1, 4):
        call("std", *small("std"), "--norm", norm, "--episodes", episodes, "--out", episodes)
    assert result("4")["episode_losses"][0] == pytest.approx(result("1")["loss"], rel=1e-3)
    assert len(set(result("4")["episode_losses"])) == 4


def test_test_examples_and_evaluation_never_touch_the_weights(small, monkeypatch):
    np.savez("set.npz", **arrays())
    flags = [*small("std"), "--dataset", "set.npz", "--norm", "batch"]
    call("std", *flags, "--out", "first", "--eval_every", 99)
    draw = train_std.Examples.draw

    def draw_other_tests(*args):
        x, y = draw(*args)
        x[:, 10:] += 99
        y[:, 10:] += 9999
        return x, y

    monkeypatch.setattr(train_std.Examples, "draw", draw_other_tests)
    call("std", *flags, "--out", "second", "--eval_every", 1)
    weights = [checkpoint(out)["model"] for out in ("first", "second")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert result("first")["loss"] != result("second")["loss"]


def test_no_example_is_in_both_halves():
    np.savez("set.npz", x=np.arange(200), y=np.arange(200), task=np.repeat(list("abcdefghij"), 20))
    source = train_std.Examples(parse("std", "--dataset", "set.npz"))
    episode = train_std.make_episode(source, 0, parse("std"))
    both = np.concatenate([episode["y_train"], episode["y_test"]]).ravel()
    assert sorted((both * episode["y_std"] + episode["y_mean"]).round()) == list(range(200))


def test_an_odd_online_pass_with_batch_norm_sees_every_example_once(small):
    flags = ["--online", "--norm", "batch", "--tasks", 3, "--train_shots", 5, "--episodes", 2]
    seen = torch.cat(list(train_std.batches([0, 1], 0, "cpu", parse("std", *flags))))
    assert seen.sort(0).values.T.tolist() == [list(range(15))] * 2
    call("std", *flags, "--out", "unbroken")
    assert sum(row["count"] for row in rows("unbroken", "train")) == 30
    for _ in range(2):
        call("std", *flags, "--out", "resumed", "--stop_after", 4)
    assert_same_bits("unbroken", "resumed")


def test_unscaled_integers_train_and_the_loss_is_in_their_units():
    np.savez("set.npz", **arrays())
    np.savez("tenfold.npz", **arrays() | {"y": 10 * arrays()["y"]})
    for name in ("set", "tenfold"):
        call("std", "--dataset", f"{name}.npz", "--episodes", 2, "--steps", 200, "--out", name)
    assert result("set")["loss"] < 0.02 * arrays()["y"].var()
    assert result("tenfold")["loss"] == pytest.approx(100 * result("set")["loss"], rel=1e-3)


def test_the_evaluation_batch_size_changes_nothing(small):
    for size in (7, 100):
        call("std", *small("std"), "--eval_batch_size", size, "--out", size)
    assert result("7")["episode_losses"] == pytest.approx(result("100")["episode_losses"])


@pytest.mark.parametrize(
    "flags",
    [f"--optimizer {name}" for name in train_std.OPTIMIZERS]
    + ["--scheduler none", "--scheduler OneCycleLR", "--optimizer_args betas=(0.5,0.9),eps=1e-3"]
    + ["--scheduler MultiStepLR --scheduler_args milestones=[50,104]"],
)
def test_every_optimizer_resumes_exactly(flags):
    flags = [*flags.split(), "--steps", 110, "--episodes", 2, "--hidden", 8, "--device", "cpu"]
    call("std", *flags, "--out", "unbroken")
    for _ in range(2):
        call("std", *flags, "--out", "resumed", "--stop_after", 103)
    assert_same_bits("unbroken", "resumed")


def test_scheduler_keywords_apply(small):
    flags = ["--scheduler", "steplr", "--scheduler_args", "step_size=4, gamma=0.5", "--lr", 0.01]
    call("std", *small("std"), *flags, "-p", 0, "--out", "run")
    assert [row["lr"] for row in rows("run", "train")] == [0.01, 0.005, 0.0025]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--episodes 1000000000", "GB of memory"),
        ("--train_shots 1000000000", "GB of memory"),
        ("--scheduler StepLR", "step_size"),
        ("--optimizer_args beta=1", "beta"),
        ("--optimizer_args eps=print(1)", "cannot make Adam"),
        ("--optimizer Rprop --wd 1", "no weight decay"),
        ("--norm batch --batch_size 1", "too small"),
    ],
)
def test_impossible_jobs_are_refused(flags, cause, refusal):
    assert cause in refusal("std", *flags.split())
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"task": None}, "task is not a file"),
        ({"y": np.zeros(299)}, "lengths 300, 299, 300"),
        ({"x": np.full(300, np.nan)}, "x must hold numbers, with no NaN"),
        ({"y": np.array(["a"] * 300)}, "y must hold numbers"),
        ({"task": np.full(300, np.nan)}, "task holds NaN"),
        ({"x": np.array([{}] * 300)}, "Python objects, as pandas gives; save x and y with"),
        ({"task": np.arange(300) % 3}, "3 tasks, too few for --tasks 10"),
        ({"task": np.arange(300) // 29}, "task 10 has 10 examples"),
    ],
)
def test_a_bad_npz_is_explained(change, cause, refusal):
    np.savez("set.npz", **{k: v for k, v in (arrays() | change).items() if v is not None})
    assert cause in refusal("std", "--dataset", "set.npz")


def test_a_file_that_is_no_npz_is_named(refusal):
    np.save("one.npy", np.zeros(3))
    Path("text.npz").write_text("x,y,task")
    for name in ("one.npy", "text.npz", "missing.npz"):
        assert name in refusal("std", "--dataset", name)
    assert "np.savez" in refusal("std", "--dataset", "text.npz")


def test_a_heavy_tail_is_not_clipped():
    x = np.random.default_rng(0).lognormal(0, 1.5, (2000, 1))
    np.savez("set.npz", x=x, y=x, task=np.arange(2000) % 10)
    call("std", "--dataset", "set.npz", "--out", "run")
    assert result("run")["loss"] < 0.01


def test_a_near_constant_input_cannot_blow_up_a_test():
    x = np.zeros((200, 1))
    x[::20], x[10::20] = 1e-3, 255  # with luck, training sees only the small ones
    np.savez("set.npz", x=x, y=x, task=np.arange(200) // 20)
    args = parse("std", "--dataset", "set.npz", "--tasks", 1)
    episodes = [train_std.make_episode(train_std.Examples(args), n, args) for n in range(20)]
    assert max(abs(episode["x_test"]).max() for episode in episodes) == 5


def test_the_baseline_is_the_loss_of_predicting_the_training_mean(small, unbroken):
    args = parse("std", *small("std"))
    episodes = [train_std.make_episode(train_std.Sines(), n, args) for n in range(5)]
    errors = [(episode["y_test"] - episode["y_train"].mean(0)) ** 2 for episode in episodes]
    assert result(unbroken("std"))["baseline_loss"] == pytest.approx(np.mean(errors))
