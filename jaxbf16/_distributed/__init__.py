"""The public collectives, and clipping."""
