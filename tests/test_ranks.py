"""The number of ranks changes nothing but the speed."""

import numpy as np
import pytest
import torch
from support import (
    as_rank,
    assert_same_bits,
    call,
    checkpoint,
    launch,
    launch_on_two_nodes,
    losses,
    result,
    rows,
    write_images,
)

import common


def test_shares_cover_a_batch_once_and_in_order():
    rng = np.random.default_rng(0)
    for size, world_size in rng.integers([0, 1], [70, 12], (200, 2)).tolist():
        shares = []
        for rank in range(world_size):
            with as_rank(rank, world_size):
                shares.append(common.share(torch.arange(size)))
        assert torch.cat(shares).tolist() == list(range(size))
        assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_generators_depend_on_every_key():
    keys = [(0, "a", 1, 2), (1, "a", 1, 2), (0, "b", 1, 2), (0, "a", 2, 1), (0, "a", 1, 2)]
    draws = [common.generator(*key).random() for key in keys]
    assert len(set(draws)) == 4 and draws[0] == draws[-1]


def test_meters_and_sync_batch_norm_match_one_process():
    assert launch("tests/collectives.py", ranks=3).count("all checks passed") == 3


def test_every_image_counts_once_and_eval_only_repeats_the_figure(classifier, small, unbroken):
    trained = unbroken(classifier)
    flags = [*small(classifier), "--eval_only", "--weights", trained / "last.pt"]
    call(classifier, *flags, "--out", "one")
    launch(classifier, *flags, "--out", "three", ranks=3)
    for out in (trained, "one", "three"):
        assert result(out)["count"] == 101
        assert result(out)["top1"] == result(trained)["top1"]
        assert result(out)["loss"] == pytest.approx(result(trained)["loss"], rel=1e-5)


def test_fewer_evaluation_images_than_ranks(classifier, small, tmp_path):
    write_images(tmp_path / "set/train", {"ant": 7, "bee": 7})
    write_images(tmp_path / "set/val", {"bee": 2})
    launch(classifier, *small(classifier), "--dataset", "set", "--out", "run", ranks=3)
    assert result("run")["count"] == 2


def test_sync_bn_gives_one_loss_curve_on_1_2_and_3_ranks(small):
    flags = [*small("scratch"), "--sync_bn", "--skip_easy", 0]
    call("scratch", *flags, "--out", 1)
    for ranks in (2, 3):
        launch("scratch", *flags, "--out", ranks, ranks=ranks)
    assert losses("2") == pytest.approx(losses("1"), abs=1e-3)
    assert losses("3") == pytest.approx(losses("1"), abs=1e-3)


def test_accumulation_over_uneven_shares_matches_the_whole_batch(small):
    flags = [*small("amp"), "--model", "resnet18", "--freeze_bn", "--clip_grad", 1, "--epochs", 1]
    call("amp", *flags, "--batch_size", 13, "--out", "whole")
    launch("amp", *flags, "--batch_size", 13, "--out", "parts", "--accum", 2)
    assert losses("parts") == pytest.approx(losses("whole"), rel=1e-4)
    weights = [checkpoint(out)["model"] for out in ("whole", "parts")]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("episodes", [1, 5])
def test_episodes_score_the_same_on_1_2_and_3_ranks(episodes, small):
    flags = [*small("std"), "--episodes", episodes, "--steps", 40, "--test_shots", 7]
    call("std", *flags, "--out", 1)
    for ranks in (2, 3):
        launch("std", *flags, "--out", ranks, ranks=ranks)
        assert losses(str(ranks)) == pytest.approx(losses("1"), rel=1e-3)
        expected = pytest.approx(result("1")["episode_losses"], rel=1e-3)
        assert result(str(ranks))["episode_losses"] == expected
        assert result(str(ranks))["count"] == 70 * episodes


@pytest.mark.parametrize(
    ("recipe", "extra"),
    [
        ("scratch", []),
        ("amp", ["--amp", "fp16"]),
        ("std", ["--episodes", 2]),
    ],
)
def test_a_resume_on_three_ranks_gives_the_same_bits(recipe, extra, small):
    """Two ranks would hide a change in the order of summing."""
    flags = [*small(recipe), *extra]
    # From its usual first scale, the scaler would skip most of so short a run.
    patch = """import functools
torch.GradScaler = functools.partial(torch.GradScaler, init_scale=64.0)"""
    options = {"ranks": 3, "patch": patch}
    launch(recipe, *flags, "--out", "unbroken", **options)
    launch(recipe, *flags, "--out", "resumed", "--stop_after", 6, **options)
    assert checkpoint("resumed")["optimizer"]
    launch(recipe, *flags, "--out", "resumed", **options)
    assert_same_bits("unbroken", "resumed")


def test_episodes_with_batch_norm_resume_to_the_same_bits(small):
    """Whole episodes sum nothing across ranks, so one rank will do."""
    flags = [*small("std"), "--norm", "batch"]
    call("std", *flags, "--out", "unbroken")
    for _ in range(2):
        call("std", *flags, "--out", "resumed", "--stop_after", 7)
    assert_same_bits("unbroken", "resumed")


@pytest.mark.parametrize(
    ("recipe", "extra"),
    [
        ("scratch", ["--sync_bn", "--skip_easy", 0]),
        ("amp", ["--model", "shufflenet_v2_x0_5", "--freeze_bn", "--lr", 1e-4]),
        ("std", ["--norm", "batch", "--optimizer", "SGD"]),
    ],
)
def test_a_run_begun_on_two_ranks_goes_on_with_three_and_one(recipe, extra, small):
    flags = [*small(recipe), *extra]
    call(recipe, *flags, "--out", "unbroken")
    launch(recipe, *flags, "--out", "moved", "--stop_after", 5)
    launch(recipe, *flags, "--out", "moved", "--stop_after", 2, ranks=3)
    call(recipe, *flags, "--out", "moved")
    assert losses("moved") == pytest.approx(losses("unbroken"), abs=1e-3)
    assert [row["count"] for row in rows("moved")] == [row["count"] for row in rows("unbroken")]


def test_two_nodes_train_stop_and_resume(recipe, small, unbroken, tmp_path):
    other = tmp_path / "other"
    other.mkdir()
    shared_disk, separate_disks = [tmp_path, tmp_path], [tmp_path, other]
    flags = [*small(recipe), "--out", "run", "--stop_after", 5]
    for cwds, step in [(shared_disk, 5), (separate_disks, 10), (shared_disk, 12)]:
        launch_on_two_nodes(recipe, *flags, cwds=cwds)
        assert checkpoint("run")["step"] == step
    assert not any(other.iterdir())
    assert losses("run") == pytest.approx(losses(unbroken(recipe)), rel=1e-6)


def test_nodes_with_different_data_are_refused_on_both(small, tmp_path):
    write_images(tmp_path / "a/set", {"ant": 10, "bee": 10})
    write_images(tmp_path / "b/set", {"ant": 10, "bee": 11})
    flags = [*small("scratch"), "--dataset", "set"]
    for output in launch_on_two_nodes("scratch", *flags, cwds=["a", "b"], succeeds=False):
        assert "error: rank 1 and rank 0 see different numbers of images" in output


def test_a_batch_too_small_for_the_ranks_is_refused_in_the_summary(recipe, small):
    flags = [*small(recipe), "--batch_size", 1, *["--episodes", 1] * (recipe == "std")]
    output = launch(recipe, *flags, succeeds=False)
    assert "too small" in output.partition("Root Cause")[2]


def test_batch_norm_on_a_split_batch_is_refused_on_cpus(small):
    output = launch("std", *small("std"), "--episodes", 1, "--norm", "batch", succeeds=False)
    assert "use --episodes 2 or more" in output


def test_shares_too_small_for_batch_norm_are_synchronised(small):
    flags = [*small("scratch"), "--batch_size", 4, "--epochs", 1, "--skip_easy", 0]
    patch = "torch.cpu._is_avx512_bf16_supported = lambda: False"  # so that the curves compare
    call("scratch", *flags, "--sync_bn", "--out", "whole")
    launch("scratch", *flags, "--out", "shared", patch=patch)
    assert losses("shared")[:2] == pytest.approx(losses("whole")[:2], abs=2e-3)


def test_train_amp_refuses_such_shares_on_cpus_unless_the_maps_are_large(small):
    flags = [*small("amp"), "--batch_size", 4, "--stop_after", 1]
    assert "raise --batch_size to 8" in launch("amp", *flags, succeeds=False)
    launch("amp", *flags, "--image_size", 128)
    launch("amp", *flags, "--freeze_bn")


def test_accuracy_does_not_depend_on_the_ranks_while_easy_images_are_skipped():
    flags = ["--width", 48, "--image_size", 16, "--batch_size", 150, "--epochs", 10]
    flags += ["--skip_easy", 0.45]
    for ranks in (1, 3):
        launch("scratch", *flags, "--out", ranks, ranks=ranks)
        assert checkpoint(str(ranks))["losses"].max() < 99  # every image was seen
    assert min(result("1")["top1"], result("3")["top1"]) >= 90
    assert result("1")["top1"] == pytest.approx(result("3")["top1"], abs=4)
