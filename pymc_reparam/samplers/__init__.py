"""MCMC algorithms. They see a target density and never a model specification."""
