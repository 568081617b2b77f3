"""Calling a model repeatably, and comparing whatever it returns."""

from collections.abc import Mapping

import torch

# Of a tensor's largest value. Rounding in fp32 stays well below it, and an adapter far above.
TOLERANCE = 1e-3


class WrongResult(Exception):
    pass


def run(function, *args, **inputs):
    """The tensors in the result, by name. Some models draw noise, and some edit their inputs."""
    torch.default_generator.manual_seed(0)
    inputs = {k: v.clone() if isinstance(v, torch.Tensor) else v for k, v in inputs.items()}
    return dict(_tensors("output", function(*args, **inputs)))


def _tensors(name, value):
    if isinstance(value, torch.Tensor) and value.numel():
        yield name, value
    elif isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(f"{name}.{key}", item)


def distance(got, expected, floor=1e-30):
    """The largest difference, over the largest value. Masks of -inf, or nearly, must coincide."""
    if got is None or got.shape != expected.shape:
        return float("inf")
    got, expected = got.detach().double(), expected.detach().double()
    is_value = expected.abs() < 1e30
    if not torch.equal(is_value, got.abs() < 1e30):
        return float("inf")
    got, expected = got.where(is_value, 0), expected.where(is_value, 0)
    return float((got - expected).abs().max() / expected.abs().max().clamp(min=floor))


def differ(one, other):
    """Whether two results are too far apart for one to pass for the other."""
    return any(distance(one.get(name), value) > 10 * TOLERANCE for name, value in other.items())


def require_near(what, got, expected, tolerance=TOLERANCE, floor=1e-30):
    for name, value in expected.items():
        if (error := distance(got.get(name), value, floor)) > tolerance:
            raise WrongResult(f"{what}: {name} is off by {error:.2g} of its largest value")
