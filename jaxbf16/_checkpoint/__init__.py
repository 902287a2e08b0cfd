"""Checkpoints in the public blockwise FP8 format: safetensors, with a scale beside each weight."""
