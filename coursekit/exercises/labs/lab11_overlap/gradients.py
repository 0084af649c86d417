"""A small network, and the verdict on its gradients, for exercises 11.3 and 11.6."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from coursekit import runtime
from coursekit.exercises.inputs import seeded
from coursekit.exercises.verdicts import Mistake

_WIDTHS = (3, 5, 7, 9, 11)  # so that no two layers are the same size
_TOLERANCE = 1e-2  # loose enough for TF32; every mistake is far larger


def network(seed: int) -> nn.Sequential:
    with seeded(seed):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(*pair), nn.Tanh()) for pair in pairwise(_WIDTHS)))
    return model.to(runtime.device())


def batches(seed: int, ranks: int, count: int) -> Tensor:
    """`count` batches for each rank."""
    shape = (ranks, count, 4, _WIDTHS[0])
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(runtime.device())


def loss_of(model: nn.Module, batch: Tensor) -> Tensor:
    loss: Tensor = model(batch).square().mean()
    return loss


def flat_gradients(model: nn.Module) -> Tensor:
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    if len(gradients) < len(list(model.parameters())):
        raise Mistake("no-gradients", "Some weights have no .grad afterwards. Did you call backward()?")
    return torch.cat([gradient.flatten() for gradient in gradients])


def gradients_alone(seed: int, batch: Tensor) -> Tensor:
    model = network(seed)
    torch.autograd.backward(loss_of(model, batch))
    return flat_gradients(model)


def same(found: Tensor, wanted: Tensor) -> bool:
    return bool((found - wanted).norm() <= _TOLERANCE * wanted.norm())
