"""Turns saved results into Markdown and a chart. It measures nothing, and needs no torch."""
