"""`accumulate_gradients`, and the two rewrites that take work out of its loop."""
