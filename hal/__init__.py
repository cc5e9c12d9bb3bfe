"""Requests, signatures, providers and the resolver that joins them."""
