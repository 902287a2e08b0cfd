"""How an op is divided among devices, and how devices add up their parts."""
