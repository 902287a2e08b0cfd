"""Reading traced programs, for `autocast`, `monitor` and `accumulate_gradients`."""
