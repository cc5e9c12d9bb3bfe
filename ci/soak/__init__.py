"""Checks too long for the tests. Run `python -m ci.soak --help` from the repository's root."""
