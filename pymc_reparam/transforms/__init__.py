"""Bijections between sampling coordinates and model parameters."""
