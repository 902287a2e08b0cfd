"""The public collectives."""
