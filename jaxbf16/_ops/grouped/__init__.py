"""Ops whose rows are divided into groups on the device, one group for each expert."""
