"""train_amp.py's input pipeline and the stock one, from JPEG to a normalised batch, on one core.

pipeline.py DATA WIDTH COUNT. The photos are 4:3 mosaics of DATA's images, saved at quality 90.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import train_amp

MEAN, STD = torch.tensor(list(train_amp.IMAGENET.values()))


def write_photos(data, folder, width, count):
    rng, side = random.Random(0), 40 if width <= 500 else 80
    paths = rng.sample(sorted(Path(data).glob("train/*/*")), 500)
    tiles = [Image.open(path).resize((side, side)) for path in paths]
    folder.mkdir()
    for index in range(count):
        photo = Image.new("RGB", (width, width * 3 // 4))
        for left in range(0, photo.width, side):
            for top in range(0, photo.height, side):
                photo.paste(rng.choice(tiles), (left, top))
        photo.save(folder / f"{index}.jpg", quality=90)


def speed(batches):
    began = time.perf_counter()
    return sum(len(labels) for _, labels in batches) / (time.perf_counter() - began)


def ours(root, epoch):
    torch.set_num_threads(1)
    train_amp.keep_freed_memory()
    samples = datasets.ImageFolder(root).samples
    keys = [(epoch, part.tolist()) for part in torch.arange(len(samples)).split(32)]
    args = argparse.Namespace(image_size=224, seed=0, workers=0, no_flip=False)
    return speed(
        train_amp.Loader(
            train_amp.Listing(samples, [], [], ""), "train", keys, torch.stack([MEAN, STD]), args
        )
    )


def stock(root):
    torch.set_num_threads(1)
    augment = [transforms.RandomResizedCrop(224, (0.25, 1)), transforms.RandomHorizontalFlip()]
    steps = transforms.Compose([*augment, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    return speed(DataLoader(datasets.ImageFolder(root, steps), batch_size=32))


def main(data, width, count):
    speeds = {"ours": [], "stock": []}
    # Ours changes how memory is allocated, so it takes its turns in a process of its own.
    with tempfile.TemporaryDirectory() as root, ProcessPoolExecutor(1) as process:
        write_photos(data, Path(root, "photos"), width, count)
        for epoch in range(15):
            speeds["ours"].append(process.submit(ours, root, epoch).result())
            speeds["stock"].append(stock(root))
    print(json.dumps({name: statistics.median(values) for name, values in speeds.items()}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
