"""Stands in for the vendor packages that an engine imports. Importing this does not import torch."""
