"""`autocast`: an interpreter of traced programs, its policy, and `explain`."""
