"""Runs the JAX version of a workload on the PyTorch model's weights and inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor, nn

import jax_field_models
import jax_models
from timing import Call
from workloads import LayerNormLSTM, RecurrentLIF

jax.config.update("jax_platforms", "cpu")

MODELS = jax_models.MODELS | jax_field_models.MODELS


def to_jax(tensor: Tensor) -> jax.Array:
    return jnp.asarray(tensor.detach().clone().numpy())


def jax_call(model: nn.Module, inputs: Tensor, mode: str) -> Call:
    """Raises unless the JAX model gives the same outputs."""
    buffers = {name: to_jax(value) for name, value in model.named_buffers()}
    forward = jax.jit(lambda parameters, xs: MODELS[type(model)](parameters | buffers, xs))
    parameters = {name: to_jax(value) for name, value in model.named_parameters()}
    xs = to_jax(inputs)
    with torch.no_grad():
        expected = model(inputs)
    # These two are chaotic: rounding errors grow, so only their first steps can agree.
    compared = slice(8 if isinstance(model, LayerNormLSTM | RecurrentLIF) else None)
    actual = np.asarray(forward(parameters, xs))
    np.testing.assert_allclose(actual[compared], expected[compared], rtol=1e-3, atol=1e-3)
    if mode == "inference":
        return lambda: forward(parameters, xs).block_until_ready()

    def loss(parameters: dict[str, jax.Array], xs: jax.Array, weights: jax.Array) -> jax.Array:
        return jnp.sum(forward(parameters, xs) * weights)

    train = jax.jit(jax.value_and_grad(loss, argnums=(0, 1) if inputs.requires_grad else 0))
    weights = to_jax(torch.randn(expected.shape))
    return lambda: jax.block_until_ready(train(parameters, xs, weights))
