"""The attention network of Ilse et al. (2018), from `torchmil`."""

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from torchmil.models import ABMIL

_MAX_EPOCHS, _PATIENCE = 40, 8


class AttentionMIL:
    """Three dense layers under attention pooling, stopped early on a fifth of the training bags."""

    def fit(self, bags: Sequence[np.ndarray], y: np.ndarray) -> Self:
        torch.manual_seed(0)
        rng = np.random.default_rng(0)
        self._scaler = StandardScaler().fit(np.concatenate(bags))
        inputs, targets = self._tensors(bags), torch.tensor(y, dtype=torch.float32)[:, None]
        widths = bags[0].shape[1], 256, 128, 64
        layers = [
            layer
            for sizes in pairwise(widths)
            for layer in (torch.nn.Linear(*sizes), torch.nn.ReLU(), torch.nn.Dropout(0.5))
        ]
        network = ABMIL((widths[0],), att_dim=64, feat_ext=torch.nn.Sequential(*layers))
        optimizer = torch.optim.Adam(network.parameters(), 5e-4, weight_decay=1e-4, fused=True)

        def loss(row: int) -> Any:
            return network.criterion(network(inputs[row]), targets[row])

        train, held = train_test_split(np.arange(len(y)), test_size=0.2, stratify=y, random_state=0)
        history: list[float] = []
        for epoch in range(_MAX_EPOCHS):
            network.train()
            for row in rng.permutation(train):
                optimizer.zero_grad()
                loss(row).backward()
                optimizer.step()
            network.eval()
            with torch.no_grad():
                history.append(sum(loss(row).item() for row in held))
            if history[-1] == min(history):
                self._network = copy.deepcopy(network).requires_grad_(False)
            if epoch + 1 >= np.argmin(history) + _PATIENCE:
                break
        return self

    def predict_proba(self, bags: Sequence[np.ndarray]) -> np.ndarray:
        logits = torch.cat([self._network(bag) for bag in self._tensors(bags)]).double()
        return torch.stack([-logits, logits], dim=1).sigmoid().numpy()

    def predict_instance_proba(self, bags: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return each instance's probability as a bag of its own.

        Attention weights rank instances only within a bag, and the figures pool all bags.
        """
        alone = (self._network(bag.transpose(0, 1)) for bag in self._tensors(bags))
        return [logits.double().sigmoid().numpy() for logits in alone]

    def _tensors(self, bags: Sequence[np.ndarray]) -> list[Any]:
        return [torch.tensor(self._scaler.transform(b), dtype=torch.float32)[None] for b in bags]
