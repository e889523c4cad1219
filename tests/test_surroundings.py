"""Terminals, clusters, containers and notebooks, as they really behave."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import (
    ROOT,
    TIMEOUT,
    assert_same_bits,
    call,
    checkpoint,
    command,
    launch,
    result,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and /proc")


def test_a_hang_up_saves_although_the_output_has_closed(recipe, small):
    patch = """vote_at_every_chance()
def hang_up():
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)
    os.kill(os.getpid(), signal.SIGHUP)
at_step(6, 0, hang_up)"""
    launch(recipe, *small(recipe), "--out", "run", patch=patch)
    assert checkpoint("run")["step"] == 6
    assert "stopped at step 6" in Path("run/log.txt").read_text()


def test_under_nohup_a_hang_up_changes_nothing(small):
    patch = """vote_at_every_chance()
signal.signal(signal.SIGHUP, signal.SIG_IGN)
at_step(6, 0, lambda: os.kill(os.getpid(), signal.SIGHUP))"""
    launch("std", *small("std"), "--out", "run", patch=patch, ranks=1)
    assert result("run")["step"] == 12


def test_sigterm_saves_where_workers_would_come_from_a_fork_server(small):
    patch = """torch.multiprocessing.set_start_method("forkserver", force=True)
vote_at_every_chance()
at_step(3, 0, lambda: (os.killpg(0, signal.SIGTERM), __import__("time").sleep(0.5)))"""
    flags = [*small("amp"), "--workers", 1, "--out", "run"]
    assert "stopped at step 3" in launch("amp", *flags, patch=patch, ranks=1)


def test_workers_with_no_shared_memory_still_deliver(small):
    patch = """import resource
def fill_shared_memory(*_):  # as in Docker, a file there cannot grow to hold a batch
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
os.register_at_fork(after_in_child=fill_shared_memory)"""
    flags = [*small("amp"), "--image_size", 96, "--epochs", 1]  # small batches never use it
    launch("amp", *flags, "--workers", 1, "--out", "run", patch=patch)
    launch("amp", *flags, "--out", "no_workers")
    assert_same_bits("run", "no_workers")


def test_jobs_that_start_together_get_a_directory_each(small, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda _: "now")
    for seed in range(3):
        call("std", *small("std"), "--seed", seed)
    assert sorted(os.listdir("runs")) == ["now_sine", "now_sine_2", "now_sine_3"]


def test_a_disk_with_no_locks_never_refuses_a_run(small, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    patch = """import errno, fcntl
def unsupported(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
os.lockf = fcntl.flock = unsupported
at_step(6, 0, die)"""
    launch("std", *small("std"), "--out", "run", patch=patch, succeeds=False)
    monkeypatch.setattr("os.lockf", unsupported)
    monkeypatch.setattr("fcntl.flock", unsupported)
    call("std", *small("std"), "--out", "run")
    assert result("run")["step"] == 12


def test_running_out_of_memory_names_the_flags(recipe, small, refusal, monkeypatch):
    monkeypatch.setattr(f"train_{recipe}.build_model", lambda *_: torch.empty(2**50))
    message = refusal(recipe, *small(recipe))
    assert "out of memory" in message and "--batch_size" in message


def test_a_layer_with_no_deterministic_kernel_names_the_flag(small, refusal, monkeypatch):
    def unpool(*_):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))

    monkeypatch.setattr("train_std.build_model", unpool)
    try:
        assert "leave out --deterministic" in refusal("std", *small("std"), "--deterministic")
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("ranks", [None, 2])
def test_main_can_be_called_again_after_a_failure_or_a_success(ranks, small):
    Path("notebook.py").write_text("""import contextlib, signal, sys
import common, train_std
flags, on_ctrl_c = sys.argv[:], signal.getsignal(signal.SIGINT)
for more in (["--dataset", "first.npz"], ["--lr", "-1"], ["--out", "one"]):
    sys.argv = flags + more
    with contextlib.suppress(SystemExit):
        common.exit_together(train_std.main)
assert signal.getsignal(signal.SIGINT) is on_ctrl_c
for out in ("two", "three"):
    sys.argv = flags + ["--out", out]
    train_std.main()
common.exit_together(lambda: None)""")
    output = launch(str(Path("notebook.py").absolute()), *small("std"), ranks=ranks)
    assert "first.npz" in output and "argument --lr" in output
    assert_same_bits("one", "three")


def test_a_flag_file_with_accents_under_an_ascii_locale(small):
    Path("flags.txt").write_text("--out café\n", encoding="utf-8")
    words = command(ROOT / "train_std.py", *small("std"), "@flags.txt")
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}
    subprocess.run(words, env=env, check=True, timeout=TIMEOUT)
    assert result("café")["step"] == 12


def test_a_gpu_whose_driver_cannot_start_is_not_used(recipe, small, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    call(recipe, *small(recipe), "--device", "auto", "--stop_after", 1, "--out", "run")
    assert "on CPU" in Path("run/log.txt").read_text()


def test_on_one_node_gloo_listens_on_loopback_alone(small):
    patch = """def show_listeners(*_):
    files = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    mine = {file.partition("socket:")[2] for file in files}
    for row in map(str.split, open("/proc/net/tcp")):
        if row[3] == "0A" and f"[{row[9]}]" in mine:
            print("listening on", row[1].split(":")[0], "as", os.getenv("GLOO_SOCKET_IFNAME"))
at_step(1, 0, show_listeners)"""
    output = launch("std", *small("std"), patch=patch, cold=True)
    listeners = {line for line in output.splitlines() if line.startswith("listening on")}
    assert listeners == {"listening on 0100007F as lo"}


def test_ctrl_c_works_again_after_a_run(small):
    before = signal.getsignal(signal.SIGINT)
    call("std", *small("std"))
    assert signal.getsignal(signal.SIGINT) is before
