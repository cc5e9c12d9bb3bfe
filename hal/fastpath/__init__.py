"""The C++ path of a repeated call, which takes a fraction of Python's host time. Without it, only speed is lost."""
