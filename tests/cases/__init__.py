"""Tiny models for faults that the official node tests miss. A few fail onnx.checker on purpose."""

CASES = {}


def case(function):
    assert function.__name__ not in CASES
    CASES[function.__name__] = function
    return function
