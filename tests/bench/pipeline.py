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
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import train_amp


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


def main(data, width, count):
    torch.set_num_threads(1)
    mean, std = torch.tensor(list(train_amp.IMAGENET.values()))
    augment = [transforms.RandomResizedCrop(224, (0.25, 1)), transforms.RandomHorizontalFlip()]
    stock = transforms.Compose([*augment, transforms.ToTensor(), transforms.Normalize(mean, std)])
    args = argparse.Namespace(image_size=224, seed=0, workers=0)
    with tempfile.TemporaryDirectory() as root:
        write_photos(data, Path(root, "photos"), width, count)
        folder = datasets.ImageFolder(root, stock)
        speeds = {"ours": [], "stock": []}
        for epoch in range(5):
            keys = [(epoch, part.tolist()) for part in torch.arange(count).split(32)]
            ours = train_amp.make_loader(folder.samples, keys, args, mean.device)
            speeds["ours"].append(speed(train_amp.on_device(ours, mean, std)))
            speeds["stock"].append(speed(DataLoader(folder, batch_size=32)))
    print(json.dumps({name: statistics.median(values) for name, values in speeds.items()}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
