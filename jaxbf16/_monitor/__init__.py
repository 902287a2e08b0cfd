"""`monitor` and `Health`: what quantizing does to each operand of each FP8 product."""
