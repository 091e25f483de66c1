"""Decoding, resizing and sampling images, and working with boxes."""
