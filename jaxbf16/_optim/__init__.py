"""Parameters and their updates: casting, master weights, clipping, AdamW and microbatches."""
