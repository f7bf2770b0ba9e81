"""Running a frozen backbone once for each image and view, instead of in every training step."""

import hashlib
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import keras
import numpy as np

from keras_rwnn.backend import translate_out_of_memory
from keras_rwnn.data.augmentation import Augment
from keras_rwnn.data.batching import EvaluationBatches, TrainingBatches
from keras_rwnn.data.disk_array import Pixels, iter_blocks, store_blocks
from keras_rwnn.data.sources import ArraySource
from keras_rwnn.distribution import predict_batch
from keras_rwnn.layers.backbone import FrozenBackbone
from keras_rwnn.models.backbones import detach_head, find_shared_backbone, hash_backbone
from keras_rwnn.progress import ItemCount, ProgressCallback
from keras_rwnn.training.methods.auxiliary_loss import AuxiliaryLossModel

_BATCH_PIXELS = 8 * 224 * 224  # Small batches keep the activations in the processor's cache.
_MAX_BATCH_SIZE = 256
_CACHED_ARRAY_COUNT = 4  # Two views of the training images, validation images and test images.

# For later calls of `fit`, other chains and scoring. An entry is freed with its backbone.
_FEATURE_ARRAYS: WeakKeyDictionary[FrozenBackbone, dict[str, Pixels]] = WeakKeyDictionary()


def compute_features(
    backbone: FrozenBackbone,
    images: Pixels,
    flip: bool = False,
    progress: ProgressCallback | None = None,
) -> Pixels:
    """Return the features of `images`, or of their mirror images. Large arrays are on disk."""
    digest = hashlib.sha256(f"{hash_backbone(backbone)} {flip} {images.shape}".encode())
    for block in iter_blocks(images):
        digest.update(np.ascontiguousarray(block))
    batch_size = int(np.clip(_BATCH_PIXELS // np.prod(images.shape[1:3]), 1, _MAX_BATCH_SIZE))

    def iter_features() -> Iterator[np.ndarray]:
        for start in range(0, len(images), batch_size):
            batch = images[start : start + batch_size]
            count = len(batch)
            # Padding the last batch avoids tracing the backbone for a second shape.
            batch = batch[np.arange(batch_size) % count, :, :: -1 if flip else 1]
            yield predict_batch(backbone.model, batch.astype("float32"))[:count].astype("float32")
            if progress:
                action = "Computing features of mirror images" if flip else "Computing features"
                progress(ItemCount(action, start + count, len(images)))

    arrays = _FEATURE_ARRAYS.setdefault(backbone, {})
    if (features := arrays.pop(digest.hexdigest(), None)) is None:
        with translate_out_of_memory():
            shape = (len(images), backbone.model.output_shape[-1])
            features = store_blocks(iter_features(), shape, np.float32)
    arrays[digest.hexdigest()] = features
    if len(arrays) > _CACHED_ARRAY_COUNT:
        del arrays[next(iter(arrays))]
    return features


def use_cached_features(
    members: Sequence[keras.Model],
    learners: Sequence[keras.Model],
    batches: TrainingBatches,
    validation: EvaluationBatches | None,
    progress: ProgressCallback,
) -> tuple[Sequence[keras.Model], TrainingBatches, EvaluationBatches | None]:
    """Return learners and batches that train the heads on features, or else the arguments.

    Features cannot be reused if a dataset or an augmentation makes new images in each epoch, or if
    teachers or custom training code need the pixels.
    """
    backbone, source, augment = find_shared_backbone(members), batches.source, batches.augment
    only_flips = augment is None or (
        type(augment) is Augment and not augment.shift and not augment.rotate
    )
    validation_source = validation.source if validation is not None else None
    if not (
        backbone
        and only_flips
        and isinstance(source, ArraySource)
        and isinstance(validation_source, ArraySource | None)
        and all(map(_accepts_features, members, learners))
    ):
        return learners, batches, validation

    flips = (False, True) if isinstance(augment, Augment) and augment.flip else (False,)
    views = [compute_features(backbone, source.arrays[0], flip, progress) for flip in flips]
    indexed_source = _replace_images(source, np.arange(source.count))
    batches = replace(batches, source=indexed_source, augment=_ViewSampler(views))
    if validation is not None and validation_source is not None:
        features = compute_features(backbone, validation_source.arrays[0], progress=progress)
        validation = replace(validation, source=_replace_images(validation_source, features))
    learners = [
        AuxiliaryLossModel([member]) if learner is member else learner
        for member, learner in zip(members, learners, strict=True)
    ]
    for learner in dict.fromkeys(learners):
        learner.heads = list(map(detach_head, learner.members))
    return learners, batches, validation


@dataclass(frozen=True)
class _ViewSampler:
    """An augmentation that replaces each image index with the features of one of its views."""

    views: Sequence[Pixels]

    def __call__(
        self, indices: np.ndarray, targets: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        view_indices = rng.integers(len(self.views), size=len(indices))
        rows = [self.views[view][index] for view, index in zip(view_indices, indices, strict=True)]
        return np.stack(rows), targets


def _accepts_features(member: keras.Model, learner: keras.Model) -> bool:
    if learner is member:
        return type(member).train_step is keras.Model.train_step
    return isinstance(learner, AuxiliaryLossModel) and not learner.teachers


def _replace_images(source: ArraySource, x: Pixels) -> ArraySource:
    source = copy(source)
    source.arrays = [x, *source.arrays[1:]]
    return source
