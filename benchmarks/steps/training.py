"""One training step of a network in each library, from the same weights and the same batch."""

import copy
import importlib
import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import linen
from flax.traverse_util import flatten_dict, unflatten_dict

import jax_gradops as jg
from benchmarks.case import CHANNELS_FIRST, CHANNELS_LAST, Role
from benchmarks.check import WrongResultError
from benchmarks.contenders import STOCK, TORCH, from_layout
from benchmarks.steps import flax_modern, flax_networks, sizes, torch_modern, torch_networks
from benchmarks.steps.model import Model
from benchmarks.steps.optimisers import AdamW, Momentum

COMPILED_TORCH = "torch.compile"
LOSS_TOLERANCE = 1e-4
# Over the norm of all the gradients. Rounding flips a few ReLUs, and batch norm spreads that.
GRADIENT_TOLERANCE = 0.05
# The libraries round to bfloat16 in different places.
MIXED_PRECISION_TOLERANCES = 0.02, 0.6


@dataclass(frozen=True)
class Network:
    in_flax: Callable[[Sequence[sizes.Tier]], linen.Module]
    in_torch: Callable[[Sequence[sizes.Tier]], torch.nn.Module]
    tiers: Sequence[sizes.Tier]
    batch: int = 8
    size: int = 224
    labels_pixels: bool = False
    # It predicts an image, by the mean squared error.
    denoises: bool = False
    optimiser: type[Momentum | AdamW] = Momentum


NETWORKS = {
    "resnet18": Network(flax_networks.ResNet, torch_networks.resnet, sizes.RESNET_18),
    "mobilenetv2": Network(
        flax_networks.MobileNetV2, torch_networks.mobilenet_v2, sizes.MOBILENET_V2
    ),
    "efficientnet_b0": Network(
        flax_networks.EfficientNet, torch_networks.efficientnet, sizes.EFFICIENTNET_B0
    ),
    "convnext_t": Network(flax_networks.ConvNeXt, torch_networks.convnext, sizes.CONVNEXT_T),
    "unet": Network(
        flax_networks.UNet, torch_networks.unet, sizes.UNET, batch=4, size=96, labels_pixels=True
    ),
    "diffusion": Network(
        flax_modern.DiffusionUNet,
        torch_modern.diffusion_unet,
        sizes.DIFFUSION_UNET,
        batch=4,
        size=32,
        denoises=True,
        optimiser=AdamW,
    ),
    "vit": Network(flax_modern.ViT, torch_modern.vit, sizes.VIT_TI, optimiser=AdamW),
    "densenet121": Network(
        flax_modern.DenseNet, torch_modern.densenet, sizes.DENSENET_121, size=96, optimiser=AdamW
    ),
    "deeplab": Network(
        flax_modern.DeepLab,
        torch_modern.deeplab,
        sizes.RESNET_50,
        batch=2,
        size=128,
        labels_pixels=True,
        optimiser=AdamW,
    ),
}


class Program(NamedTuple):
    """What XLA compiled."""

    text: str = ""
    seconds: float = 0  # To trace, lower and compile it.
    temporary_bytes: int = 0


class Trainer(NamedTuple):
    library: str
    layout: str
    step: Callable[[], float]  # Returns the loss, once the weights are updated.
    first_gradients: Callable[[], list[np.ndarray]]  # Valid after one step; in Flax's layout.
    program: Program = Program()


class Task:
    """A network's first weights, and a batch."""

    def __init__(self, network: Network, batch: int | None, size: int | None, mixed: bool = False):
        """None means the network's own. `mixed` is bfloat16, with float32 weights and loss."""
        self.network, self.mixed = network, mixed
        batch, size = batch or network.batch, size or network.size
        rng = np.random.default_rng(0)
        self.images = rng.standard_normal((batch, size, size, 3), np.float32)
        self.labels: np.ndarray
        if network.denoises:
            self.labels = rng.standard_normal(self.images.shape, np.float32)
        elif network.labels_pixels:
            self.labels = rng.integers(sizes.PIXEL_CLASSES, size=(batch, size, size))
        else:
            self.labels = rng.integers(sizes.CLASSES, size=batch)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.torch_model = network.in_torch(network.tiers)
            torch_modern.fit_to_images(self.torch_model, size)
        self.flax_model = network.in_flax(network.tiers)
        self.shapes, self.paths = _trace_parameters(self.flax_model, self.images)
        in_flax = [flatten_dict(self.shapes["params"])[path].shape for path in self.paths]
        weights = [_in_flax_layout(weight) for weight in self.torch_model.parameters()]
        if list(map(math.prod, in_flax)) != [weight.size for weight in weights]:
            raise WrongResultError("the Flax and PyTorch networks have different parameters")
        self.weights = list(map(np.reshape, weights, in_flax))  # Flax gives heads an axis.

    def in_flax(self) -> Model:
        def apply(params: Any, statistics: Any, images: jax.Array) -> Any:
            variables = {"params": params, **statistics}
            return self.flax_model.apply(variables, images, mutable="batch_stats")

        def in_flax_form(tree: Any) -> list[np.ndarray]:
            arrays = flatten_dict(tree)
            return [np.array(arrays[path]) for path in self.paths]

        params = unflatten_dict(dict(zip(self.paths, self.weights, strict=True)))
        others = {name: tree for name, tree in self.shapes.items() if name != "params"}
        return Model(params, _zeros(others), apply, in_flax_form)

    def in_library(self, library: str) -> Model:
        """MobileNetV2 in Equinox or Keras, which the other benchmarks run without."""
        module = importlib.import_module(f"benchmarks.steps.{library.lower()}_networks")
        return module.mobilenet_v2(self.network.tiers, self.weights)

    def forward(self, model: Model, params: Any, statistics: Any, images: jax.Array) -> Any:
        """The logits in float32, and the new statistics."""
        dtype = jnp.bfloat16 if self.mixed else jnp.float32
        params, images = jax.tree.map(lambda a: a.astype(dtype), (params, images))
        logits, updated = model.apply(params, statistics, images)
        return logits.astype(jnp.float32), updated

    def jax_step(self, model: Model) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """A training step, and its first state, images and labels."""
        optimiser = self.network.optimiser

        def train_step(state: Any, images: jax.Array, labels: jax.Array) -> tuple[Any, jax.Array]:
            params, statistics, optimizer_state = state

            def loss_of(params: Any) -> tuple[jax.Array, Any]:
                logits, updated = self.forward(model, params, statistics, images)
                if self.network.denoises:
                    return optax.squared_error(logits, labels).mean(), updated
                losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
                return losses.mean(), updated

            (loss, statistics), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
            params, optimizer_state = optimiser.update(params, grads, optimizer_state)
            return (params, statistics, optimizer_state), loss

        first = model.params, model.statistics, _zeros(jax.eval_shape(optimiser.init, model.params))
        images = self.images.transpose(0, 3, 1, 2) if model.channels_first else self.images
        return train_step, (first, images, self.labels)

    def jax_trainer(self, library: str, model: Model, fuse: bool = True) -> Trainer:
        """Under `enable()`, unless `library` is stock JAX."""
        train_step, arrays = self.jax_step(model)
        state, *batch = jax.tree.map(jnp.array, arrays)  # Copies, as the step donates them.
        start = time.perf_counter()
        with nullcontext() if library == STOCK else jg.enabled(fuse=fuse):
            compiled = jax.jit(train_step, donate_argnums=0).lower(state, *batch).compile()
        compile_seconds = time.perf_counter() - start

        def step() -> float:
            nonlocal state
            state, loss = jax.block_until_ready(compiled(state, *batch))
            return float(loss)

        def first_gradients() -> list[np.ndarray]:
            return list(model.in_flax_form(self.network.optimiser.first_gradients(state[2])))

        memory: Any = compiled.memory_analysis()
        program = Program(compiled.as_text() or "", compile_seconds, memory.temp_size_in_bytes)
        return Trainer(library, CHANNELS_LAST, step, first_gradients, program)

    def torch_trainer(self, layout: str, compiled: bool = False) -> Trainer:
        order = torch.channels_last if layout == CHANNELS_LAST else torch.contiguous_format
        model = copy.deepcopy(self.torch_model).to(memory_format=order)
        images = torch.from_numpy(self.images).permute(0, 3, 1, 2).clone(memory_format=order)
        labels = torch.from_numpy(self.labels)
        loss_of: Callable[..., torch.Tensor] = torch.nn.functional.cross_entropy
        if self.network.denoises:
            labels, loss_of = labels.permute(0, 3, 1, 2), torch.nn.functional.mse_loss
        update = self.network.optimiser.in_torch(list(model.parameters()))
        forward = torch.compile(model) if compiled else model

        def step() -> float:
            model.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=self.mixed):
                loss = loss_of(forward(images), labels)
            loss.backward()
            update()
            return loss.item()

        def first_gradients() -> list[np.ndarray]:
            return [_in_flax_layout(weight.grad) for weight in model.parameters()]

        return Trainer(COMPILED_TORCH if compiled else TORCH, layout, step, first_gradients)


def tolerances(mixed: bool) -> tuple[float, float]:
    """For the loss and for the gradients."""
    return MIXED_PRECISION_TOLERANCES if mixed else (LOSS_TOLERANCE, GRADIENT_TOLERANCE)


def check_first_steps(name: str, trainers: Sequence[Trainer], mixed: bool = False) -> float:
    """Takes each one's first step, and raises unless its loss and gradients are the first one's.

    Returns the largest difference of the gradients.
    """
    reference, *others = trainers
    expected_loss, expected = reference.step(), _joined(reference.first_gradients())
    differences = []
    in_loss, in_gradients = tolerances(mixed)
    for trainer in others:
        loss, gradients = trainer.step(), _joined(trainer.first_gradients())
        difference = float(np.linalg.norm(gradients - expected) / np.linalg.norm(expected))
        if not (abs(loss / expected_loss - 1) <= in_loss and difference <= in_gradients):
            raise WrongResultError(
                f"{name}, {trainer.library} ({trainer.layout}) against {reference.library}: the "
                f"loss is {loss:.6g} for {expected_loss:.6g}, and the gradients are off by "
                f"{difference:.2g} of their norm"
            )
        differences.append(difference)
    return max(differences)


def _zeros(types: Any) -> Any:
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), types)


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.ravel() for array in arrays])


def _in_flax_layout(weight: torch.Tensor) -> np.ndarray:
    array = weight.detach().numpy()
    return array if array.ndim == 1 else from_layout(CHANNELS_FIRST, Role.WEIGHT, array)


def _trace_parameters(model: linen.Module, images: np.ndarray) -> tuple[Any, list[tuple[str, ...]]]:
    """The shapes of the variables, and the parameters' paths in the order that they are made."""
    paths = []

    def init() -> Any:
        variables = model.init(jax.random.key(0), images)
        paths.extend(flatten_dict(variables["params"]))  # Leaving the trace sorts them.
        return variables

    return jax.eval_shape(init), paths
