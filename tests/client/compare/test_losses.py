from math import nan

import pytest

from profd.client._compare.losses import compare_losses, tolerance

FALLING = {step: 2 / (1 + step) for step in range(300)}


def scaled(error):
    return {step: loss + error(step) for step, loss in FALLING.items()}


@pytest.mark.parametrize(
    ("b", "precision", "agreement", "step"),
    [
        (FALLING, "float", "identical", None),
        (scaled(lambda step: 1e-7), "float", "rounding", None),
        (scaled(lambda step: 1e-9 * 1.05**step), "float", "rounding", 184),
        (scaled(lambda step: 1e-3), "half", "rounding", None),
        (scaled(lambda step: 1e-3), "float", "different", 0),
        (scaled(lambda step: 1e-3 * (step >= 200)), "float", "different", 200),
        (scaled(lambda step: 1e-8 + 1e-3 * (step >= 200)), "float", "different", 200),
        ({**FALLING, 7: nan}, "half", "different", 7),
        ({}, "float", "unseen", None),
    ],
)
def test_rounding_is_told_from_another_computation(b, precision, agreement, step):
    found = compare_losses(FALLING, b, tolerance([precision]))
    assert (found.agreement, found.step) == (agreement, step)
