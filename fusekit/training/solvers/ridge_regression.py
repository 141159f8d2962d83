"""Weighted ridge regression with exact leave-one-group-out predictions, at about the cost of one fit."""

from collections.abc import Iterator
from copy import copy

import numpy as np
import torch
from torch import Tensor

BLOCK_SIZE = 4096


class RidgeRegression:
    """The normal equations of a weighted regression, which can be solved for any penalties.

    Args:
        rows: [rows, width], possibly memory-mapped.
        targets: [rows, outputs].
        weights: [rows].
    """

    def __init__(self, rows: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        self.rows = rows
        self.targets, self.weights = torch.tensor(targets).double(), torch.tensor(weights).double()
        self.gram = torch.zeros(rows.shape[1], rows.shape[1], dtype=torch.float64)
        self.moments = torch.zeros(rows.shape[1], targets.shape[1], dtype=torch.float64)
        for start in range(0, len(rows), BLOCK_SIZE):
            block = torch.tensor(rows[start : start + BLOCK_SIZE]).double()
            weighted = block.T * self.weights[start : start + BLOCK_SIZE]
            self.gram += weighted @ block
            self.moments += weighted @ self.targets[start : start + BLOCK_SIZE]

    def subtract_prior(self, prior: np.ndarray) -> "RidgeRegression":
        """Return the regression on the residuals `targets - prior`, where `prior` is [rows, outputs]."""
        if not prior.any():
            return self
        shifted = copy(self)
        shifted.targets = self.targets - torch.from_numpy(prior)
        shifted.moments = torch.tensor(self.rows).double().T @ (shifted.targets * self.weights[:, None])
        return shifted

    def solve(self, inverse_penalties: np.ndarray) -> "RidgeSolution":
        """Solve for `inverse_penalties` of shape [width]. A value of 0 excludes that column."""
        return RidgeSolution(self, inverse_penalties)


class RidgeSolution:
    """The solution for one set of penalties.

    Attributes:
        coefficients: [width, outputs].
    """

    def __init__(self, regression: RidgeRegression, inverse_penalties: np.ndarray) -> None:
        self.regression = regression
        self.active_columns = np.flatnonzero(
            (inverse_penalties > 0) & (regression.gram.diagonal().numpy() > 0)
        )
        active_columns = torch.from_numpy(self.active_columns)
        system = regression.gram[active_columns][:, active_columns] + torch.diag(
            1 / torch.tensor(inverse_penalties[self.active_columns])
        )
        self.factor = torch.linalg.cholesky(system)
        self.coefficients = np.zeros(regression.moments.shape)
        self.coefficients[self.active_columns] = torch.cholesky_solve(
            regression.moments[active_columns], self.factor
        ).numpy()

    def predict_held_out(self, groups: list[np.ndarray]) -> np.ndarray:
        """Return predictions for the rows of `groups`, in order, as if fitted without the row's group."""
        regression, coefficients = self.regression, torch.from_numpy(self.coefficients[self.active_columns])
        predictions = []
        for batch in _batch_groups(groups):
            indices = np.concatenate(batch)
            rows = torch.from_numpy(regression.rows[indices][:, self.active_columns]).double()
            targets, sqrt_weights = regression.targets[indices], regression.weights[indices].sqrt()[:, None]
            residuals = (targets - rows @ coefficients) * sqrt_weights
            # The inner products of these rows are the entries of the hat matrix.
            whitened = torch.linalg.solve_triangular(
                self.factor.T, rows * sqrt_weights, upper=True, left=False
            )
            errors = residuals / (1 - whitened.square().sum(1, keepdim=True))
            for stop, group in zip(np.cumsum([len(group) for group in batch]), batch, strict=True):
                if len(group) > 1:
                    span = slice(stop - len(group), stop)
                    errors[span] = _solve_group_errors(whitened[span], residuals[span])
            predictions.append((targets - errors / sqrt_weights).numpy())
        return np.concatenate(predictions)


def _solve_group_errors(whitened: Tensor, residuals: Tensor) -> Tensor:
    """Solve `(I - H) errors = residuals` for one group's hat matrix `H`, in the smaller dimension."""
    row_count, width = whitened.shape
    if row_count <= width:
        return torch.linalg.solve(torch.eye(row_count) - whitened @ whitened.T, residuals)
    inner = torch.linalg.solve(torch.eye(width) - whitened.T @ whitened, whitened.T @ residuals)
    return residuals + whitened @ inner


def _batch_groups(groups: list[np.ndarray]) -> Iterator[list[np.ndarray]]:
    batch, size = [], 0
    for group in groups:
        batch.append(group)
        if (size := size + len(group)) >= BLOCK_SIZE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def group_indices(keys: np.ndarray) -> list[np.ndarray]:
    """Return the indices of every distinct value in `keys`, in sorted key order."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.unique(keys[order], return_index=True)[1][1:]) if len(keys) else []
