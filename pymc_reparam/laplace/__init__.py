"""Latent Gaussian models and their Laplace approximation."""
