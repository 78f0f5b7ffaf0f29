"""Simulation and power studies."""
