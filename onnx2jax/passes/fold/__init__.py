"""Doing at load what no call needs to do again."""
