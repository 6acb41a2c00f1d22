"""Whole models under `optimize`."""
