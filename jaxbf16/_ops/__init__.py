"""The primitives, and the scaffold that they share."""
