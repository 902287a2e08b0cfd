"""Devices, back ends and the native extension."""
