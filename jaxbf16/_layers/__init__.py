"""The differentiable layers. Each is one file, behind the protocol in `layer.py`."""
