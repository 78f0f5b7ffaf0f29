"""Blockwise samplers for mixed models, whose cost for a sweep is linear in rows and levels."""
