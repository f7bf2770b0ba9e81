"""Linear maps that turn a small 2-D correlation into an element-wise product.

For a square filter `g` of side `kernel_size` and a patch `d` of side `tile_size + kernel_size - 1`,
the output tile is `output.T(kernel(g) * patch(d))`. The Winograd, Karatsuba and Fourier algorithms
differ only in these three maps.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

# This tile size supports only feature maps of at most one tile, with "same" padding.
KARATSUBA_TILE_SIZE = 2

# By patch size. Points near the unit circle minimize the rounding error; for a patch of 10, even
# the best ones give more than 1e-4.
_INTERPOLATION_POINTS = {
    4: (0, 1, -1),
    5: (0.4, -0.4, 1.25, -1.25),
    6: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2),
    7: (0.32, -0.32, 0.87, -0.87, 1.64, -1.64),
    8: (0, 1, -1, 1 / 2, -1 / 2, 2, -2),
    9: (0.28, -0.28, 0.72, -0.72, 1.08, -1.08, 2.02, -2.02),
}


class LinearMap(NamedTuple):
    """A linear map from a square array to the operands of the element-wise product.

    Attributes:
        row_matrix: Combines the rows of the array into pairs of rows. `None` skips this step.
        matrices: One matrix per pair of rows or, without `row_matrix`, a single matrix over the
            flattened array.
    """

    row_matrix: np.ndarray | None
    matrices: np.ndarray

    @property
    def product_count(self) -> int:
        return math.prod(self.matrices.shape[:-1])

    def flip(self) -> "LinearMap":
        """Return the map that first flips its input along both axes."""
        if self.row_matrix is None:
            return LinearMap(None, self.matrices[:, ::-1])
        matrices = self.matrices.reshape(self.product_count, 2, -1)[..., ::-1]
        return LinearMap(self.row_matrix[:, ::-1], matrices.reshape(self.matrices.shape))


class Transform(NamedTuple):
    patch: LinearMap
    kernel: LinearMap
    output: LinearMap


@cache
def get_transform(tile_size: int, kernel_size: int) -> Transform:
    """Return the transform for these sizes: Fourier's where Winograd's is unstable in float32."""
    if (tile_size, kernel_size) == (KARATSUBA_TILE_SIZE, 3):
        return _build_karatsuba_transform()
    if tile_size + kernel_size - 1 in _INTERPOLATION_POINTS:
        return _build_kronecker_transform(*_build_winograd_matrices(tile_size, kernel_size))
    return _build_fourier_transform(tile_size, kernel_size)


def get_axis_matrices(tile_size: int, stride: int) -> tuple[np.ndarray, ...]:
    """Return the float32 patch, kernel and output matrices along one axis of a 3x3 kernel.

    At a `stride` of 2, the outer taps read only even pixels, and form a kernel of size 2 at stride
    1. The middle tap reads the odd pixels, with one further product for each output.
    """
    if stride == 1:
        return tuple(matrix.astype("float32") for matrix in _build_winograd_matrices(tile_size, 3))
    patch, kernel, output = (
        np.zeros((2 * tile_size + 1, size), "float32") for size in (2 * tile_size + 1, 3, tile_size)
    )
    patch[::2, ::2], kernel[::2, ::2], output[::2] = _build_winograd_matrices(tile_size, 2)
    patch[1::2, 1::2], kernel[1::2, 1], output[1::2] = np.eye(tile_size), 1, np.eye(tile_size)
    return patch, kernel, output


def _build_winograd_matrices(tile_size: int, kernel_size: int) -> tuple[np.ndarray, ...]:
    """Return the patch, kernel and output matrices of one axis, with a product per patch pixel.

    They evaluate at fixed points and at infinity, then interpolate.
    """
    patch_size = tile_size + kernel_size - 1
    points = _INTERPOLATION_POINTS[patch_size]

    def build_vandermonde(term_count: int) -> np.ndarray:
        return np.vstack([np.vander(points, term_count, increasing=True), np.eye(term_count)[-1]])

    return (
        np.linalg.inv(build_vandermonde(patch_size)).T,
        build_vandermonde(kernel_size),
        build_vandermonde(tile_size),
    )


def _build_karatsuba_transform() -> Transform:
    """Use three products instead of four per axis, assuming that the patch's border is padding."""
    patch = np.array([[0, 1, 1, 0], [0, 0, 1, 0], [0, 1, 0, 0]])
    kernel = np.array([[0, 1, 0], [0, -1, 1], [1, -1, 0]])
    output = np.array([[1, 1], [1, 0], [0, 1]])
    return _build_kronecker_transform(patch, kernel, output)


def _build_kronecker_transform(*matrices: np.ndarray) -> Transform:
    """Extend the 1-D patch, kernel and output `matrices` to both axes."""
    # At this size, one pass over memory is faster than two passes with fewer multiplications.
    return Transform(
        *(LinearMap(None, np.kron(matrix, matrix).astype("float32")) for matrix in matrices)
    )


def _build_fourier_transform(tile_size: int, kernel_size: int) -> Transform:
    """Multiply in the frequency domain, with three real products per complex product.

    `tile_size` must be even. The spectrum of a real signal is conjugate-symmetric, so only half of
    the vertical frequencies are computed. The DC and Nyquist rows are real and form the first pair.
    """
    size = tile_size + kernel_size - 1
    nyquist = size // 2
    # A real row again needs only half of the frequencies, and one product each for DC and Nyquist.
    real_row_indices = np.r_[
        : nyquist + 1, size + 1 : size + nyquist, 2 * size : 2 * size + nyquist
    ]
    multiplicities = np.where(real_row_indices % nyquist, 2, 1)[:, None]

    def build_map(
        input_size: int, coefficients: list[tuple[int, int]], inverse: bool = False
    ) -> LinearMap:
        """Each pair in `coefficients` weights the real and imaginary parts for one product."""
        angles = 2 * np.pi * np.outer(np.arange(size), np.arange(input_size)) / size
        cos, sin = np.cos(angles), np.sin(angles)
        row_pairs = np.stack([cos[:nyquist], sin[:nyquist]], axis=1)
        row_pairs[0, 1] = cos[nyquist]
        real, imaginary = np.hstack([cos, -sin]), np.hstack([sin, cos])
        complex_matrix = np.vstack([a * real + b * imaginary for a, b in coefficients])
        real_matrix = complex_matrix[real_row_indices, :input_size]
        if inverse:  # Each frequency also accounts for its omitted conjugate, if it has one.
            complex_matrix = complex_matrix * 2 / size**2
            real_matrix = real_matrix * multiplicities / size**2
        matrices = np.stack([np.kron(np.eye(2), real_matrix), *[complex_matrix] * (nyquist - 1)])
        row_matrix = row_pairs.reshape(-1, input_size)
        return LinearMap(row_matrix.astype("float32"), matrices.astype("float32"))

    return Transform(
        patch=build_map(size, [(1, 1), (0, 1), (1, 0)]),
        kernel=build_map(kernel_size, [(1, 0), (-1, 1), (1, 1)]),
        output=build_map(tile_size, [(1, 1), (1, 0), (0, -1)], inverse=True),
    )
