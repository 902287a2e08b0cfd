"""The primitives. Each is one class, behind the scaffold in `op.py`."""
