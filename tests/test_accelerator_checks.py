"""The offline command's checks tell wrong results from right ones."""

import numpy as np
import pytest

from benchmarks.accelerator.cases import TOLERANCES, make_cases
from benchmarks.accelerator.contenders import Ours
from benchmarks.accelerator.writing import write


@pytest.mark.parametrize("title", ["BERT, batch 64", "GPT-2, decoding, batch 64"])
def test_one_wrong_position_is_noticed(title, tmp_path):
    [case] = (case for case in make_cases(tmp_path, small=True) if case.title == title)
    write(case.architecture, case.path)
    ours, feeds = Ours(case, "float32"), case.feeds(case.lengths[-1])
    result = np.array(ours.generate(feeds, case.tokens) if case.tokens else ours.run(feeds))
    assert case.error(result) <= TOLERANCES["float32"]
    result[-1, -1] = result[0, 0]
    assert case.error(result) > max(TOLERANCES.values())
