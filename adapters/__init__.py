"""Providers that wrap vendor packages, one module each."""
