import pytest

from tests.cases import CASES, graphs, numbers, operators  # noqa: F401  (fills CASES)
from tests.kit import check


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    case = CASES[name]()
    check(case, jit=case.traceable)
