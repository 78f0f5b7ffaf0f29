"""Summaries, contrasts and predictions from draws."""
