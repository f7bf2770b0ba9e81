"""Stock Keras models converted to optimized PyTorch networks, for training and inference.

Training uses channels-last tensors, in-place ReLU, and a fused loss and optimizer. Inference also
folds batch normalization and freezes the weights.

Where a strided convolution needs asymmetric padding, Keras pads the end and PyTorch the start.
Kernels and images are therefore flipped on both spatial axes, which is exact and avoids a padded
copy.
"""

import ctypes
import platform
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import torch
from stock_keras import PENALTY_ATTRIBUTES, PlainSum
from torch import nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from keras_rwnn.training.optimizers import ConvMuon

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def configure_torch() -> int:
    """Apply the settings of PyTorch's tuning guide, and return the thread count."""
    # On a GPU, float32 means TensorFloat-32 products in JAX and TensorFlow too.
    torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")
    torch.backends.cudnn.benchmark = True
    torch.set_flush_denormal(True)  # As TensorFlow does.
    # Stop glibc from unmapping each large tensor, to match the recommended allocators.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
    return int(torch.get_num_threads())


class Network(nn.Module):
    """The layers and weights of a functional Keras model. It returns logits."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__()
        layers = model.layers[1:]
        layer_indices = {id(layer.output): index for index, layer in enumerate(model.layers)}
        self.input_indices = [
            [layer_indices[id(x)] for x in keras.tree.flatten(layer.input)] for layer in layers
        ]
        self.consumer_counts = Counter(
            index for input_indices in self.input_indices for index in input_indices
        )
        self.last_consumer = {
            index: step_index
            for step_index, input_indices in enumerate(self.input_indices)
            for index in input_indices
        }
        self.steps = nn.ModuleList(
            _convert_layer(
                layer, self.consumer_counts[first] == 1 and _has_new_output(model.layers[first])
            )
            for layer, (first, *_) in zip(layers, self.input_indices, strict=True)
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        values = [images]
        for step_index, (step, input_indices) in enumerate(
            zip(self.steps, self.input_indices, strict=True)
        ):
            values.append(step(*(values[index] for index in input_indices)))
            for index in input_indices:
                if self.last_consumer[index] == step_index:
                    values[index] = None  # Release the tensor, as a hand-written network would.
        return values[-1]

    def fold_batch_norm(self) -> "Network":
        """Switch to inference and fold each batch norm into the preceding convolution, in place."""
        self.eval()
        for step_index, (source, *_) in enumerate(self.input_indices):
            norm, previous = self.steps[step_index], self.steps[source - 1]
            is_pair = isinstance(norm, nn.BatchNorm2d) and isinstance(previous, nn.Conv2d)
            if source and is_pair and self.consumer_counts[source] == 1:
                self.steps[source - 1] = fuse_conv_bn_eval(previous, norm)
                self.steps[step_index] = nn.Identity()
        return self


class Ensemble(nn.Module):
    """The product rule, which adds logits."""

    def __init__(self, members: list[Network]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.stack([member(images) for member in self.members]).sum(0)


class Sum(nn.Module):
    def __init__(self, weights: torch.Tensor) -> None:
        super().__init__()
        self.weights = nn.Parameter(weights)

    def forward(self, first: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        weights = self.weights.to(first.dtype).unbind()
        total = first * weights[0]
        for x, weight in zip(others, weights[1:], strict=True):
            total = torch.addcmul(total, x, weight)
        return total


class _Function(nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.function(*inputs)


class Muon:
    """The kernel update of `ConvMuon`, with the kernels of each shape in one batch."""

    def __init__(self, kernels: list[nn.Parameter], reference: ConvMuon) -> None:
        self.momentum, self.nesterov = reference.momentum, reference.nesterov
        self.length = reference.kernel_step * float(reference.learning_rate)
        self.retained_fraction = 1 - self.length * reference.kernel_decay
        shapes = dict.fromkeys(kernel.shape for kernel in kernels)
        self.groups = [[kernel for kernel in kernels if kernel.shape == shape] for shape in shapes]
        self.velocities = [torch.zeros_like(torch.stack(group)) for group in self.groups]

    @torch.no_grad()
    def update_kernels(self) -> None:
        for group, velocity in zip(self.groups, self.velocities, strict=True):
            gradient = torch.stack([kernel.grad for kernel in group])
            velocity.mul_(self.momentum).add_(gradient)
            direction = gradient.add_(velocity, alpha=self.momentum) if self.nesterov else velocity
            steps = _orthogonalize_matrices(direction.flatten(2)).reshape(direction.shape)
            torch._foreach_mul_(group, self.retained_fraction)
            torch._foreach_add_(group, steps.unbind(), alpha=-self.length)


def _orthogonalize_matrices(matrices: torch.Tensor) -> torch.Tensor:
    """Take three Newton-Schulz steps, on the smaller Gram matrix as `ConvMuon` does."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize_matrices(matrices.mT).mT
    gram = matrices @ matrices.mT
    squared_norm = gram.diagonal(0, 1, 2).sum(1)[:, None, None] + 1e-14
    gram, product = gram / squared_norm, None
    for iteration in range(3):
        factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        factor.diagonal(0, 1, 2).add_(3.4445)
        product = factor if product is None else factor @ product
        if iteration < 2:
            gram = factor @ gram @ factor
    return (product * squared_norm.rsqrt()) @ matrices


class Trainer:
    """Trains the PyTorch equivalent of a stock Keras `model`, with its L2 penalty.

    `reference` is the `keras.optimizers.SGD` or `ConvMuon` whose settings are used.
    """

    def __init__(self, model: keras.Model, reference: keras.optimizers.SGD) -> None:
        self.network = Network(model).to(DEVICE, memory_format=torch.channels_last)
        self.autocast = create_autocast()
        penalties = [
            getattr(layer, name, None) for layer in model.layers for name in PENALTY_ATTRIBUTES
        ]
        decay = 2 * max((float(penalty.l2) for penalty in penalties if penalty), default=0.0)
        parameters, self.muon = list(self.network.parameters()), None
        if isinstance(reference, ConvMuon):
            self.muon = Muon([weight for weight in parameters if weight.ndim == 4], reference)
            parameters = [weight for weight in parameters if weight.ndim != 4]
        self.optimizer = torch.optim.SGD(
            [
                {
                    "params": [parameter for parameter in parameters if parameter.ndim > 1],
                    "weight_decay": decay,
                },
                {"params": [parameter for parameter in parameters if parameter.ndim <= 1]},
            ],
            lr=float(reference.learning_rate),
            momentum=reference.momentum,
            nesterov=reference.nesterov,
            fused=True,
        )

    def compute_outputs(self, x: np.ndarray) -> np.ndarray:
        """Return the probabilities of a training step without dropout."""
        for module in self.network.modules():
            module.training = not isinstance(module, torch.nn.Dropout)
        with torch.no_grad(), self.autocast():
            logits = self.network(_convert_to_tensor(x).to(DEVICE))
        self.network.train()
        return _convert_to_array(_compute_probabilities(logits))

    def create_epoch_function(
        self, x: np.ndarray, y: np.ndarray, batch_size: int, compiled: bool
    ) -> Callable[[], None]:
        """Return a function that trains on all of `x` once."""
        compute_loss = (
            torch.compile(self._compute_loss, dynamic=False) if compiled else self._compute_loss
        )
        batches = [_convert_to_tensor(array).split(batch_size) for array in (x, y)]
        edge_weights = [
            module.weights for module in self.network.modules() if isinstance(module, Sum)
        ]

        def train_step(images: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            loss = compute_loss(images.float(), targets)
            loss.backward()
            self.optimizer.step()
            if self.muon:
                self.muon.update_kernels()
            self.network.zero_grad()
            if edge_weights:
                with torch.no_grad():
                    torch._foreach_clamp_min_(edge_weights, 0)
            return loss.detach()

        run_step: Callable[..., torch.Tensor] = train_step
        if DEVICE == "cuda":
            run_step = _capture_cuda_graph(train_step, [parts[0] for parts in batches])

        def train_epoch() -> None:
            for batch in zip(*batches, strict=True):
                loss = run_step(*batch)
            loss.item()  # Synchronizes with the GPU.

        return train_epoch

    def _compute_loss(self, images: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with self.autocast():
            if targets.ndim == 1:
                return functional.cross_entropy(self.network(images), targets)
            return functional.binary_cross_entropy_with_logits(self.network(images), targets)


def _capture_cuda_graph(
    step: Callable[..., torch.Tensor], example_batch: list[torch.Tensor]
) -> Callable[..., torch.Tensor]:
    """Return a function that copies a batch to the GPU, and replays `step` as one CUDA graph."""
    buffers = [tensor.to(DEVICE) for tensor in example_batch]
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # Compiling and allocating must precede the capture.
        for _ in range(3):
            step(*buffers)
    torch.cuda.current_stream().wait_stream(stream)
    # The default mode would reject CUDA calls from the threads of Keras's backend.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        loss = step(*buffers)

    def replay_step(*batch: torch.Tensor) -> torch.Tensor:
        for buffer, tensor in zip(buffers, batch, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        graph.replay()
        return loss

    return replay_step


def create_predictor(
    model: keras.Model, x: np.ndarray, batch_size: int, compiled: bool
) -> Callable[[], np.ndarray]:
    """Return a function that predicts `x` with the equivalent of a stock model or ensemble."""
    members = [
        Network(layer).fold_batch_norm() for layer in model.layers if isinstance(layer, keras.Model)
    ]
    network = Ensemble(members).eval() if members else Network(model).fold_batch_norm()
    # Casting the weights once is faster than autocast, which casts them on every call.
    dtype = getattr(torch, keras.config.dtype_policy().compute_dtype)
    network.to(DEVICE, dtype, memory_format=torch.channels_last)

    def forward(images: torch.Tensor) -> torch.Tensor:
        return _compute_probabilities(network(images.to(dtype)))

    # The C++ wrapper is slow to compile, and helps only at batch size 1.
    options = {"freezing": True, "cpp_wrapper": batch_size == 1}
    run = torch.compile(forward, dynamic=False, options=options) if compiled else forward
    batches = _convert_to_tensor(x).split(batch_size)

    @torch.inference_mode()
    def predict() -> np.ndarray:
        return _convert_to_array(
            torch.cat([run(batch.to(DEVICE, non_blocking=True)) for batch in batches])
        )

    return predict


def create_autocast() -> Callable[[], Any]:
    is_mixed_precision = keras.config.dtype_policy().compute_dtype == "bfloat16"
    return partial(torch.autocast, DEVICE, torch.bfloat16, enabled=is_mixed_precision)


def _compute_probabilities(logits: torch.Tensor) -> torch.Tensor:
    return logits.float().softmax(1) if logits.ndim == 2 else logits.float().sigmoid()


def _convert_to_tensor(array: np.ndarray) -> torch.Tensor:
    """Convert `array`, flipping images and masks and moving channels first for `Network`."""
    tensor = torch.from_numpy(array)
    return tensor.flip(1, 2).permute(0, 3, 1, 2) if array.ndim == 4 else tensor


def _convert_to_array(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.permute(0, 2, 3, 1).flip(1, 2) if tensor.ndim == 4 else tensor).cpu().numpy()


def _has_new_output(layer: keras.Layer) -> bool:
    """Return whether `layer` outputs a new tensor, which a sole consumer may overwrite."""
    if isinstance(layer, PlainSum):
        return bool(layer.edge_count)
    return not isinstance(layer, keras.layers.Identity | keras.layers.InputLayer)


def _convert_layer(layer: keras.Layer, inplace: bool) -> nn.Module:
    weights = [torch.tensor(weight) for weight in layer.get_weights()]
    match layer:
        case keras.layers.Conv2D():
            size, _, channels, filters = weights[0].shape
            convolution = nn.Conv2d(
                channels, filters, size, layer.strides, size // 2, bias=layer.use_bias
            )
            module = _load_weights(
                convolution, weights[0].flip(0, 1).permute(3, 2, 0, 1), *weights[1:]
            )
            return nn.Sequential(module, nn.ReLU(True)) if _has_relu(layer) else module
        case keras.layers.DepthwiseConv2D(depth_multiplier=1, use_bias=False):
            size, _, channels, _ = weights[0].shape
            convolution = nn.Conv2d(
                channels, channels, size, layer.strides, size // 2, groups=channels, bias=False
            )
            return _load_weights(convolution, weights[0].flip(0, 1).permute(2, 3, 0, 1))
        case keras.layers.Conv2DTranspose(use_bias=False) if layer.strides == layer.kernel_size:
            size, _, filters, channels = weights[0].shape
            upsampling = nn.ConvTranspose2d(channels, filters, size, size, bias=False)
            return _load_weights(upsampling, weights[0].flip(0, 1).permute(3, 2, 0, 1))
        case keras.layers.MaxPooling2D():
            return nn.MaxPool2d(layer.pool_size, layer.strides)
        case keras.layers.Dense():
            return _load_weights(nn.Linear(*weights[0].shape), weights[0].T, weights[1])
        case keras.layers.BatchNormalization():
            return _load_weights(
                nn.BatchNorm2d(len(weights[0]), layer.epsilon, 1 - layer.momentum), *weights
            )
        case PlainSum():
            return Sum(weights[0]) if weights else nn.Identity()
        case keras.layers.Activation():
            return nn.ReLU(inplace) if _has_relu(layer) else nn.Identity()
        case keras.layers.ReLU():
            return nn.ReLU(inplace)
        case keras.layers.Identity():
            return nn.Identity()
        case keras.layers.Dropout():
            return nn.Dropout(layer.rate)
        case keras.layers.Rescaling():
            scale, offset = layer.scale, layer.offset
            return _Function(lambda x: x * scale + offset)
        case keras.layers.Average():
            return _Function(lambda first, *others: sum(others, first) / (1 + len(others)))
        case keras.layers.Concatenate():
            return _Function(lambda *maps: torch.cat(maps, dim=1))
        case keras.layers.GlobalAveragePooling2D():
            return _Function(lambda x: x.mean((2, 3)))
    raise ValueError(f"{type(layer).__name__} has no PyTorch equivalent.")


def _has_relu(layer: keras.Layer) -> bool:
    """Return whether `layer` applies ReLU. Any other activation is final and fused in the loss."""
    return layer.activation is keras.activations.relu


def _load_weights(module: nn.Module, *values: Any) -> nn.Module:
    for tensor, value in zip(module.state_dict().values(), values, strict=False):
        tensor.copy_(value)
    return module
