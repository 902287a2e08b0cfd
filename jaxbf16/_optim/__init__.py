"""Parameters and their updates: casting, master weights and clipping."""
