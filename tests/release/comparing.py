"""How today's results are compared with a release's."""

import os

ROUNDING = float(os.environ.get("MLX_STABLE_TEST_ROUNDING", "2e-5"))
"""Another processor or BLAS rounds differently. The processor that recorded a fixture meets 1e-6."""


def assert_same_shape(found, released, place):
    """Every released key is there, with a value of its kind."""
    if isinstance(released, dict) and not place.endswith(("confusion", "rounding_over_effect")):
        for key, value in released.items():
            assert key in found, f"{place}.{key}"
            assert_same_shape(found[key], value, f"{place}.{key}")
    elif isinstance(released, list) and released:
        assert_same_shape(found[0], released[0], f"{place}[0]")
    elif released is not None and found is not None:
        assert type(found) is type(released), place
