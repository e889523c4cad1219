"""Kill each recipe with SIGKILL at random moments, and check that it ends as an unbroken run does.

    python tests/bench/soak.py [--kills 50] [--only std]

The runs save at every step, so that many kills land inside a save. Linux only.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path[:0] = [str(folder) for folder in Path(__file__).resolve().parents[1:3]]

import support  # noqa: E402

SAVE_ALWAYS = "vote_at_every_chance(); common.SAVE_EVERY_SECONDS = 0"


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def soak(recipe, kills, root):
    rng, out = random.Random(0), root / recipe
    length = {
        "scratch": ["--epochs", 8 * kills, "--eval_every", 2],
        "amp": ["--epochs", 2 * kills, "--workers", 1],
        "std": ["--steps", 80 * kills],
    }
    flags = [*support.small_flags(recipe, root / "photos"), *length[recipe]]
    log, step, in_a_save = out / "log.txt", 0, 0
    for _ in range(kills):
        size = log.stat().st_size if log.exists() else 0
        process = support.start(recipe, *flags, "--out", out, patch=SAVE_ALWAYS, cold=True)
        support.wait_for(lambda size=size: log.exists() and log.stat().st_size > size, process)
        time.sleep(rng.uniform(0, 0.8))
        ranks = children(process.pid)
        for rank in rng.sample(ranks, rng.randint(1, len(ranks))):  # one rank, or both
            os.killpg(rank, signal.SIGKILL)
        support.finish(process, succeeds=False)
        in_a_save += (out / ".partial").exists()
        if step or (out / "last.pt").exists():
            assert support.checkpoint(out)["step"] >= step
            step = support.checkpoint(out)["step"]
    # A forked rank would keep this process's number of threads, and so round differently.
    support.launch(recipe, *flags, "--out", out, cold=True)
    support.launch(recipe, *flags, "--out", root / f"{recipe}_unbroken", cold=True)
    support.assert_same_bits(out, root / f"{recipe}_unbroken")
    print(f"{recipe}: {kills} kills over {step} steps, {in_a_save} in a write; the same bits")


if __name__ == "__main__":
    recipes = ["std", "scratch", "amp"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--only", nargs="+", choices=recipes, default=recipes)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        support.write_images(Path(folder, "photos"), {"ant": 25, "bee": 25, "cat": 25})
        for recipe in args.only:
            soak(recipe, args.kills, Path(folder))
