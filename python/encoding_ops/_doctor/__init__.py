"""``python -m encoding_ops doctor``. All of it works without the library, and without torch."""
