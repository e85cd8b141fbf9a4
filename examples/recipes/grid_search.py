"""Spread scikit-learn's grid search over the GPUs, with an estimator written in torch."""

import joblib
import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from torch import nn

import gpupool.joblib  # noqa: F401 - registers the backend


class Softmax(ClassifierMixin, BaseEstimator):
    def __init__(self, lr: float = 0.1, steps: int = 50) -> None:
        self.lr, self.steps = lr, steps

    def fit(self, X: np.ndarray, y: np.ndarray) -> "Softmax":
        # A worker sees only its own GPU, so "cuda" is always the right one.
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.classes_, indices = np.unique(y, return_inverse=True)
        inputs, labels = torch.tensor(X, dtype=torch.float32, device=device), torch.tensor(indices, device=device)
        weights = torch.zeros(X.shape[1], len(self.classes_), device=device, requires_grad=True)
        for _ in range(self.steps):
            (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(inputs @ weights, labels), weights)
            with torch.no_grad():
                weights -= self.lr * gradient
        self.weights_ = weights.detach().cpu().numpy()
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.classes_[(X @ self.weights_).argmax(axis=1)]


X, y = load_digits(return_X_y=True)
# A refit would run in this process, as it does with any backend.
search = GridSearchCV(Softmax(), {"lr": [0.01, 1.0], "steps": [5, 100]}, cv=3, refit=False)

with joblib.parallel_config(backend="gpupool"):
    search.fit(X / 16, y)

print(f"Best accuracy: {search.best_score_:.3f}, with {search.best_params_}")
