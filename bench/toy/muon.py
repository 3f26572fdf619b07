"""The Muon optimiser in float32.

`torch.optim.Muon` orthogonalises in bfloat16, which on a CPU with no bfloat16 instructions takes longer than
the forward and backward passes together.
"""

from collections.abc import Iterable

import torch

MOMENTUM = 0.95


def orthogonalise(matrix: torch.Tensor) -> torch.Tensor:
    """Bring every singular value near 1, by five quintic Newton-Schulz steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.7750 * gram) @ matrix
    return matrix


class Muon(torch.optim.Optimizer):
    """Orthogonalised Nesterov momentum, scaled so that it shares a learning rate with AdamW."""

    def __init__(self, matrices: Iterable[torch.Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for matrix in group["params"]:
                velocity = self.state[matrix].setdefault("velocity", torch.zeros_like(matrix))
                velocity.lerp_(matrix.grad, 1 - MOMENTUM)
                update = orthogonalise(matrix.grad.lerp(velocity, MOMENTUM))
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.sub_(update, alpha=group["lr"] * 0.2 * max(matrix.shape) ** 0.5)
