"""Recognising what exporters spell out, and removing what no call needs to compute."""
