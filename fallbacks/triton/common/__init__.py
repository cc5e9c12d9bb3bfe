"""Device code that every attention kernel shares."""
