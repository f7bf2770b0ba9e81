"""The decode stage of both tasks: decode many items on a thread pool into one stored array."""

import math
import os
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched
from typing import NamedTuple

import numpy as np

from keras_rwnn.data.decoding import DecodedImage, Size, UnreadableImageError, convert_image
from keras_rwnn.data.disk_array import Pixels, iter_blocks, store_blocks
from keras_rwnn.data.grouping import hash_images
from keras_rwnn.data.image_set import Images
from keras_rwnn.data.pixel_conversion import (
    ImageStatistics,
    PixelConversion,
    ValueRange,
    complete_conversion,
    infer_conversion,
    is_opaque_8_bit,
    measure_image,
)
from keras_rwnn.data.readers.listing import TRAIN, Listing, ProgressFunction, ignore_progress
from keras_rwnn.formatting import format_count

MAX_NATIVE_SIDE = 128
DEFAULT_SIDE = 96
MAX_TINY_SIDE = 64
_SIZE_SAMPLE_COUNT = 100
_MAX_THREADS = 8  # Each thread may hold one full-resolution image.


class DecodeResult(NamedTuple):
    """The decoded rows, the item index of each row, and the error of each failed item index."""

    pixels: Pixels
    indices: list[int]
    errors: dict[int, UnreadableImageError]


def decode_items(
    decode_item: Callable[[int], np.ndarray],
    indices: Sequence[int],
    row_shape: tuple[int, ...],
    source_sizes: Sequence[Size],
    progress: ProgressFunction = ignore_progress,
) -> DecodeResult:
    """Call `decode_item` on each index and store the results in order, on disk if they are large.

    Args:
        decode_item: Returns a uint8 array of `row_shape`, or raises `UnreadableImageError`.
        indices: The items to decode.
        row_shape: The shape of one decoded item.
        source_sizes: A sample of the sizes of the encoded images.
        progress: Called before each chunk and at the end.
    """
    # Decoding a small image mostly holds the GIL, so threads would only add contention.
    use_threads = any(max(size) > MAX_NATIVE_SIDE for size in source_sizes)
    thread_count = min(os.cpu_count() or 1, _MAX_THREADS)
    chunk_size = 16 * thread_count if use_threads else 256
    decoded_indices: list[int] = []
    errors: dict[int, UnreadableImageError] = {}

    def try_decode(index: int) -> np.ndarray | UnreadableImageError:
        try:
            return decode_item(index)
        except UnreadableImageError as error:
            # A copy without the traceback, whose frames reference the partly decoded image.
            return UnreadableImageError(error.file, error.reason)

    def iter_rows() -> Iterator[np.ndarray]:
        with ThreadPoolExecutor(thread_count) as pool:
            # Submitting one chunk at a time bounds the number of results in memory.
            for chunk_index, chunk in enumerate(batched(indices, chunk_size)):
                progress("Reading images", chunk_index * chunk_size, len(indices))
                results = pool.map(try_decode, chunk) if use_threads else map(try_decode, chunk)
                for index, result in zip(chunk, results, strict=True):
                    if isinstance(result, UnreadableImageError):
                        errors[index] = result
                    else:
                        decoded_indices.append(index)
                        yield result
        progress("Reading images", len(indices), len(indices))

    pixels = store_blocks(iter_rows(), (len(indices), *row_shape))
    return DecodeResult(pixels, decoded_indices, errors)


def decode_images(
    decode: Callable[[int, Size | None, bool], DecodedImage],
    indices: Sequence[int],
    row_shape: tuple[int, int, int],
    source_sizes: Sequence[Size],
    progress: ProgressFunction = ignore_progress,
    *,
    conversion: PixelConversion | None = None,
    pixel_range: ValueRange | None = None,
    training_indices: Iterable[int] | None = None,
) -> tuple[DecodeResult, PixelConversion]:
    """Decode images as `decode_items` does, and return them with their one pixel conversion.

    The first pass measures the images, and applies the conversion that the first image implies. A
    second pass is needed only if the other images change that conversion.

    Args:
        decode: Called with an index, and the `size` and `per_source` of `decode_image`.
        indices: The images to decode.
        row_shape: The (height, width, channels) to convert each image to.
        source_sizes: A sample of the sizes of the encoded images.
        progress: Called before each chunk and at the end of each pass.
        conversion: The conversion of an earlier data set. By default it is inferred.
        pixel_range: The black and white levels of an inferred conversion.
        training_indices: The images to infer the conversion from. By default, all.
    """
    size, channels = row_shape[:2], row_shape[2]
    training = set(indices if training_indices is None else training_indices)
    measurements: dict[int, ImageStatistics] = {}
    indices_of_8_bit_images: set[int] = set()
    prefetched: dict[int, DecodedImage] = {}

    def decode_and_measure(index: int) -> DecodedImage:
        image = decode(index, size, conversion is not None and conversion.per_source)
        pixels = image.pixels
        if not isinstance(pixels, np.ndarray) or pixels.dtype == np.uint8:
            indices_of_8_bit_images.add(index)
        if (
            index not in measurements
            and isinstance(pixels, np.ndarray)
            and not is_opaque_8_bit(pixels)
            and (conversion is None or conversion.get_range(pixels.dtype) is None)
        ):
            measurements[index] = measure_image(pixels)
        return image

    def resolve_conversion() -> PixelConversion:
        resolved = conversion or infer_conversion(
            [image for index, image in measurements.items() if index in training],
            [image for index, image in measurements.items() if index not in training],
            not training.isdisjoint(indices_of_8_bit_images),
            pixel_range,
        )
        return complete_conversion(resolved, list(measurements.values()))

    def decode_all(applied: PixelConversion) -> DecodeResult:
        def decode_item(index: int) -> np.ndarray:
            image = prefetched.pop(index, None) or decode_and_measure(index)
            return convert_image(image, size, channels, applied)

        return decode_items(decode_item, indices, row_shape, source_sizes, progress)

    for index in indices[:1]:
        with suppress(UnreadableImageError):  # The first pass reports it.
            prefetched[index] = decode_and_measure(index)
    assumed = resolve_conversion()
    result = decode_all(assumed)
    if (resolved := resolve_conversion()) != assumed:
        del result  # Release its storage first.
        result = decode_all(resolved)
    return result, resolved


def decode_listing(
    listing: Listing,
    indices: np.ndarray,
    size: Size,
    channels: int | None,
    progress: ProgressFunction,
    skip_unreadable: bool,
    *,
    conversion: PixelConversion | None = None,
    pixel_range: ValueRange | None = None,
) -> tuple[Images, np.ndarray, PixelConversion]:
    """Decode the entries at `indices`. Return the images, their indices and their conversion.

    With `channels=None`, the result has 1 channel if every image is grayscale. Skipped files are
    reported in `listing.notes`. `decode_images` describes `conversion` and `pixel_range`.
    """
    decode_channels = channels or listing.max_channels
    (pixels, decoded_indices, errors), conversion = decode_images(
        listing.decode_image,
        indices.tolist(),
        (*size, decode_channels),
        _sample_sizes(listing, indices, apply_orientation=False),
        progress,
        conversion=conversion,
        pixel_range=pixel_range,
        training_indices=(index for index, role in enumerate(listing.roles) if role == TRAIN),
    )
    if errors:
        details = "".join(
            f"\n  {listing.entries[index].name}: {error.reason}" for index, error in errors.items()
        )
        if not skip_unreadable or not decoded_indices:
            raise ValueError(
                f"{format_count(len(errors), 'file')} of {len(indices):,} cannot be read. Repair "
                f"or remove them, or skip them with --skip-unreadable:{details}"
            )
        listing.notes.append(f"Skipped {format_count(len(errors), 'unreadable file')}:{details}")
    if channels is None and decode_channels == 3 and _is_grayscale(pixels):
        first_channel = (block[..., :1] for block in iter_blocks(pixels))
        pixels = store_blocks(first_channel, (*pixels.shape[:3], 1))
    names = [listing.entries[index].name for index in decoded_indices]
    images = Images(pixels, listing.encode_labels()[decoded_indices], names, hash_images(pixels))
    return images, np.array(decoded_indices), conversion


def infer_size(listing: Listing, indices: np.ndarray, photo_size: Size | None = None) -> Size:
    """Return the majority size if it is small, and otherwise a square of at most `DEFAULT_SIDE`.

    `photo_size` replaces a result whose sides are above `MAX_TINY_SIDE`.
    """
    size = _infer_small_size(listing, indices)
    return photo_size if photo_size and min(size) > MAX_TINY_SIDE else size


def _infer_small_size(listing: Listing, indices: np.ndarray) -> Size:
    sizes = _sample_sizes(listing, indices, apply_orientation=True)
    if not sizes:  # `decode_listing` reports the unreadable files.
        return DEFAULT_SIDE, DEFAULT_SIDE
    modal_size, frequency = Counter(sizes).most_common(1)[0]
    if frequency > len(sizes) / 2 and max(modal_size) <= MAX_NATIVE_SIDE:
        return modal_size
    median_side = statistics.median(math.sqrt(height * width) for height, width in sizes)
    side = min(DEFAULT_SIDE, round(median_side))
    return side, side


def _sample_sizes(listing: Listing, indices: np.ndarray, *, apply_orientation: bool) -> list[Size]:
    sizes = []
    for index in indices[:: math.ceil(len(indices) / _SIZE_SAMPLE_COUNT)].tolist():
        with suppress(UnreadableImageError):
            size = listing.read_size(index)
            if apply_orientation and size[0] != size[1] and max(size) <= MAX_NATIVE_SIDE:
                size = listing.decode_image(index, None, False).size  # EXIF may swap the sides.
            sizes.append(size)
    return sizes


def _is_grayscale(pixels: Pixels) -> bool:
    return all(np.all(block == block[..., :1]) for block in iter_blocks(pixels))
