"""Values as parts of a compile cache's key: by their form alone, or with their content."""

from collections.abc import Hashable
from typing import Any

import numpy as np


def form(value: Any) -> Hashable:
    if isinstance(value, list):
        return list, *map(form, value)
    return value is None if value is None or isinstance(value, dict) else (value.shape, value.dtype)


def content(value: Any) -> Hashable:
    if isinstance(value, list):
        return list, *map(content, value)
    if isinstance(value, dict):
        return dict, *((key, content(np.asarray(item))) for key, item in value.items())
    if value is None:
        return None
    value = np.asarray(value)
    return form(value), tuple(value.flat) if value.dtype == object else value.tobytes()
