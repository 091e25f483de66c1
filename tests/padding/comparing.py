"""Comparing a padded program with the exact ones, at many sizes and with poison in the padding.

An exact program for each size would take too long. So onnxruntime and `onnx.reference` are asked
first, and the exact program has the last word wherever they refuse or disagree.
"""

import warnings
from contextlib import contextmanager, suppress
from functools import cached_property
from unittest import mock

import numpy as np
import onnxruntime as ort
from onnx.reference import ReferenceEvaluator

import onnx2jax
from onnx2jax.padding import NoRule, Padder
from onnx2jax.runtime.buckets import Buckets, serving
from tests.kit import Case, assert_matches
from tests.padding.building import BUCKETS, Example, value_of

#: Of n, m and k. A program is traced for the first that the model takes.
SIZES = [(3, 5, 4), (6, 9, 7), (1, 1, 1), (4, 4, 4), (0, 3, 2), (2, 0, 3), (2, 3, 0)]
#: These are tried only where an exact program need not be compiled for them.
MORE_SIZES = [(1, 8, 2), (5, 1, 6), (2, 6, 1), (6, 2, 3), (2, 7, 5), (5, 3, 7), (6, 6, 6)]


class Declined(BaseException):
    """No padded program serves the call."""


class Unpadded(BaseException):
    """A node has no rule. The runtime would catch a mere `Exception`, and fall back."""


def poisoned(x, shape):
    if x.dtype.kind in "iu":
        limits = np.iinfo(x.dtype)
        padded = np.resize(np.array([limits.max, 1, limits.min], x.dtype), shape)
    else:
        padded = np.full(shape, np.nan).astype(x.dtype)
    padded[tuple(map(slice, x.shape))] = x
    return padded


@contextmanager
def only_padded(*, may_compile=True):
    """Within this the padding holds poison, and a call that needs an exact program is declined."""
    interpret, run = Padder.interpret, Buckets.run

    def strictly(*arguments, **options):
        if not may_compile:
            raise Declined
        try:
            return interpret(*arguments, **options)
        except NoRule as error:
            raise Unpadded(str(error)) from error

    def padded(*arguments):
        if (outputs := run(*arguments)) is None:
            raise Declined
        return outputs

    with (
        mock.patch.object(serving, "padded_copy", poisoned),
        mock.patch.object(Padder, "interpret", strictly),
        mock.patch.object(Buckets, "run", padded),
    ):
        yield


class Comparison:
    def __init__(self, example: Example):
        self.example = example
        self.proto, self.inputs = example.built()

    @cached_property
    def padded(self):
        sizes = [size for x in self.inputs.values() for size in x.shape if type(size) is not int]
        buckets = {repr(size): [value_of(size, BUCKETS)] for size in sizes}
        return onnx2jax.load(self.proto, shapes="padded", buckets=buckets, **self.example.options)

    @cached_property
    def exact(self):
        return onnx2jax.load(self.proto, shapes="exact", **self.example.options)

    def feeds(self, sizes):
        rng, named = np.random.default_rng(sizes), dict(zip(BUCKETS, sizes, strict=True))
        return {name: x.drawn(named, rng) for name, x in self.inputs.items()}

    def check(self, sizes=SIZES, more_sizes=MORE_SIZES) -> int:
        """How many calls were served. Each was right, and each other was refused or empty."""
        calls = {}
        for each in (*sizes, *more_sizes):
            feeds = self.feeds(each)
            calls.setdefault(tuple(x.shape for x in feeds.values()), (feeds, each in sizes))
        if not any(self.by_onnxruntime(feeds) for feeds, _ in calls.values()):
            self._session = None  # it lacks this form, so its refusals say nothing
        return sum(self._check(*call) for call in calls.values())

    def assert_equal(self, got, want, where="outputs"):
        tolerance = self.example.tolerance
        assert_matches(Case(self.proto, {}, tolerance, tolerance), got, want, where)

    def _check(self, feeds, is_essential) -> bool:
        where = f"for {[x.shape for x in feeds.values()]}, outputs"
        is_empty, want = any(x.size == 0 for x in feeds.values()), self.by_onnxruntime(feeds)
        if (got := self._served(feeds, may_compile=False)) is None:
            if is_empty or (want is None and (self._session or not is_essential)):
                return False
            if (got := self._served(feeds, may_compile=True)) is None:
                assert self._exactly(feeds) is None, f"{where} need an exact program"
                return False
        if self._agrees(got, want) or self._agrees(got, self._by_reference(feeds)):
            return True
        if not is_essential and not self._session:
            return False
        want = self._exactly(feeds)
        assert want is not None, f"{where} should be refused"
        self.assert_equal(got, want, where)
        return True

    def _agrees(self, got, want):
        with suppress(AssertionError):
            self.assert_equal(got, want)
            return True
        return False

    def _served(self, feeds, may_compile):
        with suppress(Declined), only_padded(may_compile=may_compile):
            return list(self.padded(feeds).values())

    def _exactly(self, feeds):
        with suppress(onnx2jax.Onnx2JaxError):
            return list(self.exact(feeds).values())

    def by_onnxruntime(self, feeds):
        with suppress(Exception):
            if all(x.size for x in feeds.values()):  # an empty one can crash it
                return self._session.run(None, feeds)
        return None

    def _by_reference(self, feeds):
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            return ReferenceEvaluator(self.proto).run(None, feeds)

    @cached_property
    def _session(self):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        with suppress(Exception):
            return ort.InferenceSession(self.proto.SerializeToString(), options)
