"""`estimate_memory` against TensorFlow's own GPU allocator, with XLA and convolutions."""

import pytest

from benchmarks.suites import estimates


@pytest.mark.slow
@pytest.mark.parametrize("name", estimates.MODELS)
def test_the_estimate_is_within_15_percent_of_the_peak(name):
    estimate, peak = estimates.in_own_process(name)
    assert estimate == pytest.approx(peak, rel=0.15)
