"""Plants the errors with which a device might reject a fast path."""

import os

import mlx.core as mx

VARIABLE = "MLX_STABLE_TEST_REJECT"
PLACES = {
    "attention": (mx.fast, "scaled_dot_product_attention"),
    "recurrence": (mx.fast, "gated_delta_update"),
    "compile": (mx, "compile"),
}


def plant(patch, name, after=0, error=None):
    """Reject every call but the first `after`. Returns the list that counts the calls."""
    owner, attribute = PLACES[name]
    real, calls = getattr(owner, attribute), []

    def rejecting(*given, **named):
        # The libraries compile small functions of their own as they are imported.
        if name != "compile" or given[0].__module__.startswith("mlx_stable"):
            calls.append(attribute)
            if len(calls) > after:
                raise error or RuntimeError(f"[metal::Device] Unable to load kernel {attribute}")
        return real(*given, **named)

    patch(owner, attribute, rejecting)
    return calls


def plant_from_environment():
    """In a child process. The variable holds the number of calls to attention that succeed."""
    if after := os.environ.get(VARIABLE):
        plant(setattr, "attention", int(after))
    return bool(after)
