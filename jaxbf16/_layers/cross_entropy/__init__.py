"""`linear_cross_entropy`: its layer, the op that loops over tokens, and the head's products."""
