"""Signals, kills, crashes, full disks and NaNs lose nothing."""

import math
import os
import re
import signal
import sys
from pathlib import Path

import pytest
from support import (
    assert_same_bits,
    call,
    checkpoint,
    contents,
    finish,
    free_port,
    launch,
    launch_on_two_nodes,
    losses,
    result,
    rows,
    start,
    wait_for,
)

import common

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


def with_workers(recipe, flags):
    return [*flags, "--out", "run", *["--workers", 1] * (recipe == "amp")]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
def test_a_signal_to_torchrun_saves_and_says_how_to_continue(recipe, number, small):
    endless = ["--steps" if recipe == "std" else "--epochs", 10**6, "--eval_every", 10**6]
    process = start(recipe, *with_workers(recipe, small(recipe)), *endless, cold=True)
    metrics = Path("run/metrics.jsonl")
    wait_for(lambda: metrics.exists() and metrics.stat().st_size, process)
    os.kill(process.pid, number)
    output = finish(process, succeeds=None)
    assert "run the same command again to continue" in output
    assert "DataLoader worker" not in output
    assert checkpoint("run")["step"] == int(re.search(r"stopped at step (\d+)", output)[1]) > 0


def test_a_signal_to_one_rank_stops_all_at_one_step(recipe, small, unbroken):
    flags = with_workers(recipe, small(recipe))
    patch = "vote_at_every_chance(); at_step(6, 1, lambda: os.killpg(0, signal.SIGTERM))"
    assert "stopped at step 6" in launch(recipe, *flags, patch=patch)
    launch(recipe, *flags)
    assert_same_bits("run", unbroken(recipe))


def test_a_signal_in_evaluation_stops_it_and_the_resume_repeats_it(classifier, small, unbroken):
    flags = with_workers(classifier, small(classifier))
    patch = """vote_at_every_chance()
def interrupt(*_):
    if rank == 1 and not torch.is_grad_enabled():
        os.killpg(0, signal.SIGINT)
before(common, "classification_sums", interrupt)"""
    assert "stopped at step 4" in launch(classifier, *flags, patch=patch)
    assert rows("run", "eval") == []
    launch(classifier, *flags)
    assert_same_bits("run", unbroken(classifier))


def test_a_kill_in_a_save_leaves_the_last_checkpoint_and_no_torn_row(recipe, small, unbroken):
    patch = """vote_at_every_chance()
common.SAVE_EVERY_SECONDS = 0
def tear(descriptor):
    if os.fstat(descriptor).st_size > 10**5:  # a checkpoint, and not the metrics
        os.ftruncate(descriptor, 1000)
        die()
at_step(8, 0, lambda: before(os, "fsync", tear))"""
    launch(recipe, *small(recipe), "--out", "run", patch=patch, succeeds=False)
    assert checkpoint("run")["step"] == 7  # between evaluations, so the timer saved it
    with open("run/metrics.jsonl", "a") as metrics:
        metrics.write('{"split": "tra')
    launch(recipe, *small(recipe), "--out", "run")
    assert_same_bits("run", unbroken(recipe))


def test_a_kill_between_last_and_best_is_made_good(small, unbroken):
    patch = """def kill(path, data):
    if path.name == "best.pt":
        die()
at_step(12, 0, lambda: before(common, "write_atomically", kill))"""
    launch("std", *small("std"), "--out", "run", patch=patch, succeeds=False)
    assert (checkpoint("run")["step"], checkpoint("run", "best.pt")["step"]) == (12, 8)
    launch("std", *small("std"), "--out", "run")
    assert_same_bits("run", unbroken("std"))


def test_best_never_gives_way_to_a_worse_model_after_a_resume(small):
    rising = ["--scheduler", "StepLR", "--scheduler_args", "step_size=4,gamma=30"]
    call("std", *small("std"), *rising, "--out", "run", "--stop_after", 5)
    call("std", *small("std"), *rising, "--out", "run")
    assert result("run")["loss"] > result("run")["best"]["loss"]
    assert checkpoint("run", "best.pt")["step"] == result("run")["best"]["step"] == 4


def test_max_restarts_finishes_the_run_with_the_same_bits(recipe, small, unbroken):
    flags, launcher = with_workers(recipe, small(recipe)), ["--standalone", "--max-restarts", 1]
    output = launch(recipe, *flags, launcher=launcher, patch="first_attempt and at_step(7, 1, die)")
    assert "continuing from step" in output
    assert_same_bits("run", unbroken(recipe))


def test_max_restarts_on_two_nodes(small, unbroken, tmp_path):
    patch = "os.path.exists('died') or at_step(7, 1, lambda: (open('died', 'w'), die()))"
    options = {"cwds": [tmp_path] * 2, "launcher": ["--max-restarts", 3], "patch": patch}
    output, _ = launch_on_two_nodes("std", *small("std"), "--out", "run", **options)
    assert "continuing from step 4" in output
    assert losses("run") == pytest.approx(losses(unbroken("std")), rel=1e-6)


def test_max_restarts_when_the_other_node_is_stuck(small, unbroken):
    """As under NCCL, the survivor waits. Its agent restarts it, but does not count a restart."""
    patch = """def stick():
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pause()
if not os.path.exists("died"):
    at_step(7, 0, stick)
    at_step(7, 1, lambda: (open("died", "w"), die()))"""
    launcher = ["--nnodes", 2, "--max-restarts", 1, "--local_addr", "127.0.0.1"]
    launcher += ["--rdzv_backend", "c10d", "--rdzv_endpoint", f"127.0.0.1:{free_port()}"]
    flags = [*small("std"), "--out", "run"]
    for node in [start("std", *flags, ranks=1, launcher=launcher, patch=patch) for _ in range(2)]:
        finish(node)
    assert losses("run") == pytest.approx(losses(unbroken("std")), rel=1e-6)


def test_an_exception_on_one_rank_ends_the_others_and_is_shown(recipe, small):
    flags = with_workers(recipe, small(recipe))
    patch = "at_step(6, 1, lambda: 1 / 0)"
    output = launch(recipe, *flags, patch=patch, succeeds=False, cold=recipe == "amp")
    assert "ZeroDivisionError" in output.partition("Root Cause")[2]
    assert "SIGKILL" not in output  # which torchrun resorts to when a rank hangs
    assert checkpoint("run")["step"] == 4


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("recipe", "extra", "ranks"),
    [
        ("std", [], None),
        ("std", ["--episodes", 1], 2),
        ("scratch", ["--stop_after", 1], None),
        ("amp", ["--workers", 1], None),
    ],
)
def test_gloo_ends_before_python_does(recipe, extra, ranks, small):
    """A thread that outlives Python now and then aborts a run that has succeeded."""
    patch = "count_gloo_threads_at_exit()"
    output = launch(recipe, *small(recipe), *extra, patch=patch, ranks=ranks, cold=True)
    assert output.count("gloo threads left: 0") == (ranks or 1)


def test_a_full_disk_damages_nothing(recipe, small):
    patch = """import resource
import shutil
at_step(5, 0, lambda: shutil.copy("run/last.pt", "good.pt"))
at_step(6, 0, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5)))"""
    output = launch(recipe, *small(recipe), "--out", "run", patch=patch, succeeds=False)
    assert "error: cannot write run/last.pt" in output
    assert Path("run/last.pt").read_bytes() == Path("good.pt").read_bytes()
    assert not Path("run/.partial").exists()


def test_a_read_only_directory_is_refused(small, tmp_path):
    call("std", *small("std"), "--out", "run", "--stop_after", 5)
    saved = contents("run")
    tmp_path.chmod(0o755)
    for path in [Path("run"), *Path("run").rglob("*")]:
        path.chmod(0o555)
    # Permissions do not bind root, so root becomes nobody once its imports are done.
    patch = "before(common, 'claim_directory', lambda *_: os.geteuid() or os.seteuid(65534))"
    output = launch("std", *small("std"), "--out", "run", patch=patch, ranks=None, succeeds=False)
    assert re.search("error: .*Permission denied: .*run", output)
    assert contents("run") == saved


def test_a_second_launch_on_a_live_directory_is_refused(small, refusal):
    flags = [*small("std"), "--steps", 10**8, "--eval_every", 10**8, "-p", 0, "--out", "run"]
    live = start("std", *flags, ranks=None)
    try:
        wait_for(Path("run/log.txt").exists, live)
        assert "in use by a run that is still going" in refusal("std", *flags)
    finally:
        live.terminate()
    assert "stopped at step" in finish(live)


def test_a_nan_on_one_rank_stops_all_and_is_never_saved(recipe, small):
    patch = """def spoil(optimizer, *_):
    optimizer.param_groups[0]["params"][0].data.fill_(float("nan"))
at_step(5, 1, lambda: before(torch.optim.Optimizer, "zero_grad", spoil))"""
    output = launch(recipe, *small(recipe), "--out", "run", patch=patch, succeeds=False)
    cause = "episode 3 has a NaN or infinite loss by step 8" if recipe == "std" else "error: NaN"
    assert cause in output.partition("Root Cause")[2]
    assert checkpoint("run")["step"] == 4
    assert common.all_finite(checkpoint("run"))
    assert all(map(math.isfinite, losses("run")))


def test_weights_that_have_just_overflowed_are_not_saved(small, refusal):
    flags = ["--optimizer", "sgd", "--lr", 1e18, "--wd", 1e18, "--stop_after", 2, "--out", "run"]
    assert "NaN or infinity" in refusal("scratch", *small("scratch"), *flags)
    assert not Path("run/last.pt").exists()
