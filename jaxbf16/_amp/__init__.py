"""Mixed precision for whole models."""
