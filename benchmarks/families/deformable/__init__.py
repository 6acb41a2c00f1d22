"""Deformable attention and convolution."""
