"""What every other part builds on: dtypes, argument checks, `Quantized`, and leaves of models."""
