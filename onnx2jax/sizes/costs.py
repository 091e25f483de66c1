"""What a program costs, as formulas over its sizes."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

#: The places of some sizes that are multiplied.
Term: TypeAlias = tuple[int, ...]


class Cost(NamedTuple):
    #: In all the tensors whose sizes vary, and in the largest of them.
    elements: int
    largest: int
    #: In matrix products and their like, which do more work than their tensors show.
    multiplications: int


@dataclass
class CostModel:
    """For each measure of a `Cost`, its terms with their coefficients."""

    elements: Counter[Term] = field(default_factory=Counter)
    largest: Counter[Term] = field(default_factory=Counter)
    multiplications: Counter[Term] = field(default_factory=Counter)
    #: The room of each size, by its place.
    capacities: dict[int, int] = field(default_factory=dict)

    def add_tensor(self, term: Term, coefficient: int) -> None:
        self.elements[term] += coefficient
        self.largest[term] = max(self.largest[term], coefficient)

    def add(self, other: "CostModel", times: int) -> None:
        """Work that is repeated takes no more memory."""
        self.elements.update({term: n * times for term, n in other.elements.items()})
        self.multiplications.update({term: n * times for term, n in other.multiplications.items()})
        self.largest |= other.largest
        self.capacities |= other.capacities

    def at(self, numbers: Sequence[Any] | Mapping[int, Any]) -> Cost:
        """With these values in the places."""

        def values(terms: Counter[Term]) -> Iterator[int]:
            for term, coefficient in terms.items():
                yield coefficient * math.prod([max(numbers[place] or 0, 1) for place in term])

        largest = max(values(self.largest), default=0)
        return Cost(sum(values(self.elements)), largest, sum(values(self.multiplications)))
