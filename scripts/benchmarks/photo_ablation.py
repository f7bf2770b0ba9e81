"""Measure what the randomly wired stage, the ring and fine-tuning add to a linear classifier.

    python scripts/benchmarks/photo_ablation.py beans/data --seeds 3

Each row is the smallest member's test accuracy. All seeds share one split and its features.
"""

import argparse
import time
from dataclasses import replace
from statistics import mean, stdev

from rwnn_cli.console import import_keras_silently

import_keras_silently()

import keras  # noqa: E402

from keras_rwnn import Chain, load_backbone, load_images  # noqa: E402
from keras_rwnn.data.image_set import ImageSet  # noqa: E402
from keras_rwnn.models.backbones import PreparedBackbone, prepare_backbone  # noqa: E402
from keras_rwnn.runs.chains import build_and_compile, build_members, get_fit_arguments  # noqa: E402
from keras_rwnn.runs.pretrained import PHOTO_SIZE  # noqa: E402
from keras_rwnn.runs.scoring import iter_probabilities  # noqa: E402
from keras_rwnn.runs.settings import ResolvedSettings, Settings  # noqa: E402

_ROWS = {
    "linear": "A linear classifier, for the ring's epochs",
    "stage": "With the stage, for one member's epochs",
    "control": "With the stage, for the ring's epochs",
    "ring": "The ring (the default)",
    "fine-tune": "The ring with --fine-tune",
}


def build_models(
    row: str, settings: ResolvedSettings, data: ImageSet, backbone: PreparedBackbone
) -> Chain:
    chain = build_members(settings, data, 0, backbone)
    if row in ("ring", "fine-tune"):
        return chain
    member = chain[0]
    if row == "linear":
        logits = member.get_layer("classify_pooled").output
        member = keras.Model(member.input, keras.layers.Activation("softmax")(logits))
    return Chain([member], chain.seed)


def measure_accuracy(row: str, seed: int, data: ImageSet, backbone: PreparedBackbone) -> float:
    requested = Settings(backbone="mobilenet_v3", fine_tune=row == "fine-tune", seed=seed)
    settings = requested.completed(data)
    chain = build_and_compile(settings, lambda: build_models(row, settings, data, backbone))
    if len(chain) == 1:
        epochs = settings.epochs * (1 if row == "stage" else settings.length)
        settings = replace(settings, method="independent", epochs=epochs, interval=epochs)
    no_validation = data.validation.subset(slice(0))
    chain.fit(**get_fit_arguments(settings, data.train, no_validation), verbose=0)
    blocks = iter_probabilities([chain[0]], data.test)
    predictions = [label for block in blocks for label in block[:, 0].argmax(-1)]
    return float((data.test.y == predictions).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("--label")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", nargs="+", choices=_ROWS, default=list(_ROWS))
    arguments = parser.parse_args()
    data = load_images(arguments.source, size=PHOTO_SIZE, label=arguments.label)
    network = load_backbone()
    frozen_backbone = prepare_backbone(network, data.form.shape)
    print("| training | test accuracy | processor seconds of the last seed |\n| --- | --- | --- |")
    for row in arguments.rows:
        backbone = frozen_backbone
        if row == "fine-tune":
            backbone = prepare_backbone(network, data.form.shape, fine_tune=True)
        percentages = []
        for seed in range(arguments.seeds):
            start_time = time.process_time()
            percentages.append(100 * measure_accuracy(row, seed, data, backbone))
        spread = f" ± {stdev(percentages):.1f}" if len(percentages) > 1 else ""
        seconds = time.process_time() - start_time
        print(f"| {_ROWS[row]} | {mean(percentages):.1f}{spread} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
