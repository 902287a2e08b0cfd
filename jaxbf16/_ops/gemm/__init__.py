"""Dense GEMMs, in blockwise FP8 and in bf16."""
