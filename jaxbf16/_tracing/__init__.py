"""What the interpreters of `autocast` and `monitor` share: reading traced programs."""
