"""Label 32 px images in a plain loop on all cores: label_loop.py amp|scratch CHECKPOINT FOLDER"""

import csv
import os
import sys

import torch
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms

import train_scratch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BF16 = DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported()


@torch.inference_mode()
def main(recipe, checkpoint, folder):
    stored = torch.load(checkpoint, map_location="cpu", weights_only=True)
    classes = stored["classes"]
    if recipe == "amp":
        model = models.shufflenet_v2_x0_5(num_classes=len(classes))
    else:
        width = stored["model"]["head.weight"].shape[1]
        model = train_scratch.FastNet(len(classes), width, torch.randn(9, 3, 8, 8))
    model.load_state_dict(stored["model"])
    model.to(DEVICE).eval()
    steps = [transforms.ToTensor(), transforms.Normalize(stored["mean"], stored["std"])]
    images = datasets.ImageFolder(folder, transforms.Compose(steps))
    paths = (path for path, _ in images.samples)
    with open(os.path.join(folder, "labels.csv"), "w", newline="") as file:
        for batch, _ in DataLoader(images, 64, num_workers=os.cpu_count() // 2):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=BF16):
                confidences, guesses = model(batch.to(DEVICE)).float().softmax(1).max(1)
            names = [classes[guess] for guess in guesses.tolist()]
            csv.writer(file).writerows(zip(names, confidences.tolist(), paths, strict=False))


if __name__ == "__main__":
    main(*sys.argv[1:])
