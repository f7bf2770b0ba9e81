"""What a user would run on photos instead: fine-tuning, or logistic regression on frozen features.

    python scripts/benchmarks/photo_peers.py fine-tuning DIRECTORY --seed 0

DIRECTORY has train/, val/ and test/, each with a directory per class. The test accuracy is printed.
"""

import argparse
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
from PIL import Image, ImageOps

_MODEL_NAME = "mobilenetv3_large_100.ra_in1k"
_SIZE = (224, 224)
_EPOCHS = 5
_BATCH_SIZE = 32
_PEAK_LEARNING_RATE = 1e-3
_PENALTIES = (1000.0, 100.0, 10.0, 1.0)
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Split(NamedTuple):
    """uint8 images of shape (count, height, width, 3), and their class indices."""

    images: torch.Tensor
    labels: torch.Tensor


def read_image(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        image.draft("RGB", _SIZE)
        upright = ImageOps.exif_transpose(image).convert("RGB")
        return np.asarray(upright.resize(_SIZE, Image.Resampling.BILINEAR))


def read_split(directory: Path, split_name: str) -> Split:
    """Decode each image once, which is faster than a data loader that decodes in every epoch."""
    class_names = sorted(path.name for path in (directory / "train").iterdir())
    paths = sorted((directory / split_name).glob("*/*"))
    with ThreadPoolExecutor() as executor:
        images = np.stack(list(executor.map(read_image, paths)))
    labels = [class_names.index(path.parent.name) for path in paths]
    return Split(torch.from_numpy(images), torch.tensor(labels))


def create_model(class_count: int) -> torch.nn.Module:
    model = timm.create_model(_MODEL_NAME, pretrained=True, num_classes=class_count)
    return model.to(_DEVICE, memory_format=torch.channels_last)


def normalize_images(images: torch.Tensor) -> torch.Tensor:
    mean = torch.tensor(timm.data.IMAGENET_DEFAULT_MEAN, device=_DEVICE)
    deviation = torch.tensor(timm.data.IMAGENET_DEFAULT_STD, device=_DEVICE)
    return ((images.to(_DEVICE) / 255 - mean) / deviation).permute(0, 3, 1, 2)


@torch.inference_mode()
def predict_outputs(model: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
    model.eval()
    return torch.cat([model(normalize_images(batch)) for batch in images.split(_BATCH_SIZE)]).cpu()


def run_fine_tuning(directory: Path) -> float:
    """Train every layer with AdamW, one cycle and horizontal flips. Return the test accuracy."""
    train, test = read_split(directory, "train"), read_split(directory, "test")
    model = create_model(int(train.labels.max()) + 1)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    step_count = math.ceil(len(train.labels) / _BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, _PEAK_LEARNING_RATE, total_steps=_EPOCHS * step_count
    )
    for _ in range(_EPOCHS):
        # Batches of nearly equal size, since a tiny last one would disturb batch normalization.
        for indices in torch.randperm(len(train.labels)).tensor_split(step_count):
            images = train.images[indices]
            is_flipped = torch.rand(len(indices)) < 0.5
            images[is_flipped] = images[is_flipped].flip(2)
            logits = model(normalize_images(images))
            loss = torch.nn.functional.cross_entropy(logits, train.labels[indices].to(_DEVICE))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    return float((predict_outputs(model, test.images).argmax(1) == test.labels).float().mean())


def run_logistic_regression(directory: Path) -> float:
    """Fit the pooled features, with the penalty that validates best. Return the test accuracy."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    model = create_model(0)
    splits = (read_split(directory, name) for name in ("train", "val", "test"))
    train, validation, test = (
        (predict_outputs(model, images).numpy(), labels.numpy()) for images, labels in splits
    )
    classifiers = [
        make_pipeline(StandardScaler(), LogisticRegression(alpha=value, max_iter=1000)).fit(*train)
        for value in _PENALTIES
    ]
    best = min(
        classifiers,
        key=lambda c: log_loss(validation[1], c.predict_proba(validation[0]), labels=c.classes_),
    )
    return float(best.score(*test))


PEERS = {"fine-tuning": run_fine_tuning, "logistic-regression": run_logistic_regression}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    print(PEERS[arguments.peer](arguments.directory))


if __name__ == "__main__":
    main()
