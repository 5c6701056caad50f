"""The training loop and seeding of the random number generators."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf, isfinite

import torch

from pyg_fair_impute.errors import ConvergenceError
from pyg_fair_impute.evaluation.learners import Learner


@contextmanager
def seed_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the CPU's and ``device``'s generators, and restore their states on exit."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


def fit_learner(learner: Learner, max_epochs: int | None) -> int:
    """Train full-batch with Adam, restore the best epoch's weights, and return the epoch count."""
    network = learner.network
    optimizer = torch.optim.Adam(
        network.parameters(), learner.learning_rate, weight_decay=learner.weight_decay, fused=True
    )
    best_score = (-inf, -inf)
    last_improved_epoch = 0
    best_state = {}
    for epoch in range(1, (max_epochs or learner.max_epochs) + 1):
        network.train()
        network.zero_grad()
        learner.compute_training_loss().backward()
        optimizer.step()

        network.eval()
        with torch.no_grad():
            score = learner.compute_validation_score()
        if not all(map(isfinite, score)):
            raise ConvergenceError(
                "Training diverged: scale the columns of x and the edge weights (got a validation "
                f"loss that is not finite in epoch {epoch})"
            )
        if score[0] > best_score[0]:
            last_improved_epoch = epoch
        if score > best_score:
            best_score = score
            best_state = {name: tensor.clone() for name, tensor in network.state_dict().items()}
        if epoch - last_improved_epoch >= learner.early_stopping_epochs:
            break
    network.load_state_dict(best_state)
    return epoch
