"""The optimisers, each in optax and in PyTorch."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
import torch

LEARNING_RATE, MOMENTUM, WEIGHT_DECAY, MOST_NORM, AVERAGING = 1e-3, 0.9, 1e-2, 1.0, 1e-3


class Momentum:
    _sgd = optax.sgd(LEARNING_RATE, MOMENTUM)
    init = _sgd.init

    @classmethod
    def update(cls, params: Any, gradients: Any, state: Any) -> tuple[Any, Any]:
        updates, state = cls._sgd.update(gradients, state)
        return optax.apply_updates(params, updates), state

    @staticmethod
    def first_gradients(state: Any) -> Any:
        """From the state after one step."""
        return state[0].trace

    @staticmethod
    def in_torch(weights: list[Any]) -> Callable[[], Any]:
        return torch.optim.SGD(weights, LEARNING_RATE, MOMENTUM).step


class AdamW:
    """With clipping by the global norm, and a moving average of the weights."""

    _adamw = optax.chain(
        optax.clip_by_global_norm(MOST_NORM),
        optax.adamw(LEARNING_RATE, MOMENTUM, weight_decay=WEIGHT_DECAY),
    )

    @classmethod
    def init(cls, params: Any) -> Any:
        return cls._adamw.init(params), params

    @classmethod
    def update(cls, params: Any, gradients: Any, state: Any) -> tuple[Any, Any]:
        updates, moments = cls._adamw.update(gradients, state[0], params)
        params = optax.apply_updates(params, updates)
        return params, (moments, optax.incremental_update(params, state[1], AVERAGING))

    @staticmethod
    def first_gradients(state: Any) -> Any:
        return jax.tree.map(lambda mean: np.asarray(mean) / (1 - MOMENTUM), state[0][1][0].mu)

    @staticmethod
    def in_torch(weights: list[Any]) -> Callable[[], Any]:
        adamw = torch.optim.AdamW(weights, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
        averages = list(map(torch.zeros_like, weights))

        @torch.no_grad()
        def update() -> None:
            torch.nn.utils.clip_grad_norm_(weights, MOST_NORM, foreach=True)
            adamw.step()
            torch._foreach_lerp_(averages, weights, AVERAGING)

        return update
