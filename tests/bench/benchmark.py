"""Run the recipes and their baselines in turn, and print the ratios.

    python tests/bench/benchmark.py CIFAR_FOLDER [--photos FOLDER] [--quick] [--only sine pipeline]

CIFAR_FOLDER has train/ and test/; the photos have train/ and val/. It uses 2 ranks on CPUs, or 1
if there is a GPU. Memory is the peak of the largest process. Run nothing else meanwhile.
"""

import argparse
import importlib.util
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
GPU = torch.cuda.is_available()
RANKS = 1 if GPU else 2
SHORT_RECIPE = "--width 144 --epochs 5 --batch_size 200 --lr 0.08 --shift 1".split()
SHORT_RECIPE += "--start_scale 0.53 0.79 --eval_every 5".split()


def measure(script, *flags, ranks=RANKS):
    """Run a script. Return its wall time and memory, with the JSON object that it prints."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", ranks]
    command = [str(word) for word in [sys.executable, *(torchrun if ranks else []), script, *flags]]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    if ranks and not GPU:
        env["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env)
        _, status, usage = os.wait4(process.pid, 0)
        found = {"wall": time.perf_counter() - began, "gigabytes": usage.ru_maxrss * 1024 / 1e9}
        log.seek(0)
        lines = log.readlines()
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{''.join(lines)}")
    return found | json.loads(next((line for line in lines if line.startswith('{"')), "{}"))


def ours(recipe, *flags, to_the_end=True, ranks=RANKS, root=ROOT):
    out = Path(tempfile.mkdtemp(prefix=f"{recipe}_", dir=args.runs))
    scripts = [HERE / "timed.py"] * (to_the_end and root == ROOT) + [root / f"train_{recipe}.py"]
    found = measure(*scripts, *flags, "--out", out, ranks=ranks) | {"out": out}
    if to_the_end:
        return found | json.loads((out / "result.json").read_text())
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    speeds = [row["examples_per_second"] for row in rows[1:]]  # the first row is warm-up
    return found | {"speed": statistics.harmonic_mean(speeds)}


def show(name, run, detail):
    if "bookkeeping_seconds" in run:
        detail += f"; bookkeeping {run['bookkeeping_seconds'] / run['wall']:.1%}"
    print(f"  {name:<26}{run['wall']:7.1f} s {run['gigabytes']:5.2f} GB  {detail}", flush=True)


def fastest_precision():
    """Return the precision in which the record is fastest."""
    precisions = ["fp16"] if GPU else ["fp32", *["bf16"] * torch.cpu._is_avx512_bf16_supported()]
    records = {name: measure(HERE / "record.py", name, ranks=None) for name in precisions}
    for name, record in records.items():
        detail = f"trains in {record['training_seconds']:.1f} s, {record['petaflops']:.3f} PFLOP"
        show(f"the record, {name}", record, detail)
    return min(records, key=lambda name: records[name]["training_seconds"])


def accuracy():
    precision = fastest_precision()
    recipes = [("short recipe", SHORT_RECIPE), ("default flags", [])]
    for name, flags in recipes[:1] if args.quick else recipes:
        # A shared host's speed drifts, so the record is timed before and after every run.
        runs, records = [], [measure(HERE / "record.py", precision, ranks=None)]
        for seed in range(1 if args.quick else 3):
            runs.append(ours("scratch", "--dataset", args.data, *flags, "--seed", seed))
            records.append(measure(HERE / "record.py", precision, ranks=None))
            show(f"{name}, seed {seed}", runs[-1], f"top-1 {runs[-1]['top1']:.2f}")
        mean = {key: statistics.mean(r[key] for r in runs) for key in ("top1", "wall")}
        times = [round(r["wall"] if GPU else r["training_seconds"], 1) for r in records]
        flops = measure(HERE / "flops.py", runs[0]["out"], ranks=None)["petaflops"]
        print(f"  the record in {precision} meanwhile: {times} s")
        ratio = f"{statistics.mean(times) / mean['wall']:.2f}x the record"
        print(f"=> {name}: {mean['top1']:.2f}% in {mean['wall']:.0f} s, {flops:.3f} PFLOP, {ratio}")


def fixed_model(recipe, model, batch_size, warmup, rounds):
    """All take turns, and each keeps its best round."""
    warmup = 20 if GPU else warmup
    steps = warmup * (3 if args.quick else 5)
    flags = ["--model", model, "--batch_size", batch_size]
    own = [*flags, "--dataset", args.data, "--image_size", 32, "-p", warmup, "--stop_after", steps]
    installed = [name for name in ("lightning", "accelerate") if importlib.util.find_spec(name)]
    peers, runs = [], {"": [], "--compile": []} if GPU else {"": []}
    for _ in range(1 if args.quick else rounds):
        for peer in ["plain", *installed]:
            timing = ["--warmup", warmup, "--steps", steps]
            peers.append(measure(HERE / "peers.py", peer, args.data, *flags, *timing))
            show(f"{model}, {peer}", peers[-1], f"{peers[-1]['speed']:.1f} images/s")
        for extra, found in runs.items():
            found.append(ours(recipe, *own, *extra.split(), to_the_end=False))
            show(f"{model}, ours {extra}", found[-1], f"{found[-1]['speed']:.1f} images/s")
    for extra, found in runs.items():
        ratio = max(run["speed"] for run in found) / max(peer["speed"] for peer in peers)
        print(f"=> {model} {extra}: {ratio:.2f}x the best peer")


def wrn():
    fixed_model("scratch", "wrn16_1", 256, warmup=8, rounds=1)
    if not args.quick:
        fixed_model("scratch", "wrn40_2", 256, warmup=2, rounds=1)


def resnet():
    fixed_model("amp", "resnet18", 256 if GPU else 64, warmup=4, rounds=2)  # the margin is thin


def pipeline():
    for width, count in [(500, 256), (2000, 64)]:
        run = measure(HERE / "pipeline.py", args.data, width, count, ranks=None)
        show(f"{width} px photos", run, f"{run['ours']:.0f} and {run['stock']:.0f} images/s")
        print(f"=> input pipeline at {width} px: {run['ours'] / run['stock']:.2f}x")


def sine():
    episodes = 512 if GPU else 64
    each = episodes // RANKS
    published = measure(HERE / "sine_loop.py", "published", 1, 2000 if args.quick else 10_000)
    projected = published["seconds_a_step"] * 10_000 * each
    show("published protocol", published, f"{episodes} episodes take {projected:.0f} s")
    run = ours("std", "--episodes", episodes)
    show("train_std.py", run, f"test MSE {run['loss']:.5f}, loop {run['seconds']:.1f} s")
    plain = measure(HERE / "sine_loop.py", "default", each, 500)
    loop = plain["seconds_a_step"] * 500 * each
    show("our model, plain loop", plain, f"loop {loop:.1f} s")
    for name, whole, steady in [
        ("published", projected, projected),
        ("plain", plain["wall"], loop),
    ]:
        ratios = f"{whole / run['wall']:.1f}x whole process, {steady / run['seconds']:.1f}x loop"
        print(f"=> sine against the {name} loop: {ratios}")


def scaling():
    """The default schedule pressed into an epoch, but for its last step and the evaluation."""
    flags = ["--dataset", args.data, "--epochs", 1, "-p", 5]
    flags += ["--stop_after", 30 if args.quick else 99]
    one, two = (ours("scratch", *flags, to_the_end=False, ranks=ranks) for ranks in (1, 2))
    show("1 rank", one, f"{one['speed']:.0f} images/s")
    show("2 ranks", two, f"{two['speed']:.0f} images/s")
    steady, whole = two["speed"] / one["speed"], one["wall"] / two["wall"]
    print(f"=> 2 ranks against 1: {steady:.2f}x steady, {whole:.2f}x whole process")


def link_images(folder, count, classes):
    """Fill class folders with hard links to the training images."""
    images = itertools.cycle(sorted(Path(args.data).glob("train/*/*")))
    for label in range(classes):
        (folder / str(label)).mkdir(parents=True)
        for index, image in zip(range(count // classes), images, strict=False):
            os.link(image, folder / str(label) / f"{index}{image.suffix}")


def listing():
    """From command to first step, on a folder with a val/, and on one with a tenth held out."""
    flags = ["--model", "squeezenet1_1", "--image_size", 32, "--stop_after", 2, "-p", 1]
    for count in (60_000, 600_000):
        with tempfile.TemporaryDirectory(dir=args.runs) as folder:
            link_images(Path(folder, "train"), count, 100)
            link_images(Path(folder, "val"), 1000, 100)
            for name, dataset in [("split", folder), ("held out", Path(folder, "train"))]:
                runs = {root: [] for root in (ROOT, *args.against)}
                for _, root in itertools.product(range(3), runs):
                    options = {"to_the_end": False, "root": root}
                    runs[root].append(ours("amp", *flags, "--dataset", dataset, **options))
                for root, found in runs.items():
                    show(f"{count} files, {name}", min(found, key=lambda r: r["wall"]), root.name)


def fine_tuning():
    if not args.photos:
        return print("fine-tuning needs --photos")
    runs = {"tutorial": [], "train_amp.py": []}
    for seed in range(1 if args.quick else 3):
        runs["tutorial"].append(measure(HERE / "tutorial.py", args.photos, seed, ranks=None))
        flags = ["--dataset", args.photos, "--pretrained", "--seed", seed]
        runs["train_amp.py"].append(ours("amp", *flags))
        for name, found in runs.items():
            show(f"{name}, seed {seed}", found[-1], f"top-1 {found[-1]['top1']:.2f}")
    top1, wall = ([statistics.mean(r[k] for r in runs[n]) for n in runs] for k in ("top1", "wall"))
    print(f"=> fine-tuning: {top1[1]:.2f}% against {top1[0]:.2f}%, at {wall[0] / wall[1]:.2f}x")
    frozen = ours("amp", *flags, "--freeze_backbone")
    show("--freeze_backbone", frozen, f"top-1 {frozen['top1']:.2f}")


def labelling():
    flags = ["--dataset", args.data, "--image_size", 32, "--stop_after", 2, "-p", 1]
    for recipe, model in [
        ("amp", ["--model", "shufflenet_v2_x0_5"]),
        ("scratch", ["--width", 120]),
    ]:
        weights = ours(recipe, *flags, *model, to_the_end=False)["out"] / "last.pt"
        for count in (6000, 60_000):
            with tempfile.TemporaryDirectory(dir=args.runs) as folder:
                link_images(Path(folder), count, 1)
                run = ours(recipe, "--eval_only", "--weights", weights, "--dataset", f"{folder}/0")
                plain = measure(HERE / "label_loop.py", recipe, weights, folder, ranks=None)
            show(f"{recipe}, {count} images", run, "")
            show("a plain loop", plain, "")
            print(f"=> labelling {count} images: {plain['wall'] / run['wall']:.2f}x")


if __name__ == "__main__":
    order = (sine, pipeline, scaling, wrn, resnet, listing, labelling, fine_tuning, accuracy)
    parts = {part.__name__: part for part in order}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=os.path.abspath, help="folder with train/ and test/")
    parser.add_argument("--photos", type=os.path.abspath, help="folder to fine-tune on")
    parser.add_argument(
        "--against", nargs="*", type=Path, default=[], help="checkouts, for listing"
    )
    parser.add_argument("--quick", action="store_true", help="leave out the long runs")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="parts to run")
    parser.add_argument("--runs", type=Path, default="runs/benchmark", help="for run directories")
    args = parser.parse_args()
    args.runs.mkdir(parents=True, exist_ok=True)
    hardware = torch.cuda.get_device_name() if GPU else f"{os.cpu_count()} CPU cores"
    print(f"{hardware}, torch {torch.__version__}, {RANKS} rank(s)")
    for name in args.only:
        parts[name]()
