"""Differentiable FP8 matmuls."""
