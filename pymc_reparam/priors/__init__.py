"""Prior distributions of coefficients and hyperparameters."""
