"""The recipe of PyTorch's transfer-learning tutorial, in one process: tutorial.py PHOTOS SEED

Like the tutorial, it evaluates after every epoch. Unlike it, it uses bf16 where that is native.
"""

import json
import os
import sys

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BF16 = DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported()


def load(folder, *crop):
    scale = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    images = datasets.ImageFolder(folder, transforms.Compose([*crop, transforms.ToTensor(), scale]))
    workers = os.cpu_count() // 2  # on two cores, the tutorial's four would slow it down
    return DataLoader(images, 4, shuffle=True, num_workers=workers, persistent_workers=True)


def main(root, seed):
    torch.manual_seed(seed)
    augment = transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()
    train = load(f"{root}/train", *augment)
    test = load(f"{root}/val", transforms.Resize(256), transforms.CenterCrop(224))
    model = models.resnet18(weights="DEFAULT")
    model.fc = torch.nn.Linear(model.fc.in_features, len(train.dataset.classes))
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), lr=0.001, momentum=0.9)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=7, gamma=0.1)
    forward = torch.autocast(DEVICE, torch.bfloat16, enabled=BF16)(model)

    for _ in range(25):
        model.train()
        for images, labels in train:
            F.cross_entropy(forward(images.to(DEVICE)).float(), labels.to(DEVICE)).backward()
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()
        model.eval()
        with torch.no_grad():
            hits = torch.cat([forward(x.to(DEVICE)).argmax(1).cpu() == y for x, y in test])
    print(json.dumps({"top1": 100 * hits.float().mean().item()}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
