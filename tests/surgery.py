"""Ways to plant a fault in a model."""

import shutil

import mlx.core as mx
from safetensors.numpy import load_file, save_file

from mlx_stable.models.loading import load_weights
from mlx_stable.session import session


def edited(source, target, change):
    """A copy of a model whose tensors `change(name, tensor)` has altered in place."""
    shutil.copytree(source, target)
    tensors = load_file(target / "model.safetensors")
    for name, tensor in tensors.items():
        change(name, tensor)
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return target


def scaled(source, target, factors):
    def change(name, tensor):
        for ending, factor in factors.items():
            if name.endswith(ending):
                tensor *= factor

    return edited(source, target, change)


def poisoned(tiny, target, word):
    """Any row with the one-token `word` goes non-finite, in every dtype."""
    (token,) = tiny.tokenizer.encode(word, add_special_tokens=False)

    def change(name, tensor):
        if name.endswith("embed_tokens.weight"):
            tensor[token] = float("nan")

    return edited(tiny.path, target, change)


def after_loading(monkeypatch, change):
    def load(*arguments):
        model = load_weights(*arguments)
        change(model)
        return model

    monkeypatch.setattr(session, "load_weights", load)


def wrap(module, around):
    """Make this one instance return `around(original call, x)`."""
    original = type(module)

    def call(self, x):
        return around(lambda x: original.__call__(self, x), x)

    object.__setattr__(module, "__class__", type(original.__name__, (original,), {"__call__": call}))


def naive_norms(model):
    """The hand-written RMSNorm of other trainers, which squares in half precision."""
    for module in model.module.modules():
        if type(module).__name__ == "RMSNorm":

            def norm(_, x, module=module):
                half = x.astype(mx.float16)
                return (
                    half * mx.rsqrt(mx.square(half).mean(axis=-1, keepdims=True) + module.eps)
                ) * module.weight

            wrap(module, norm)


@mx.custom_function
def spoil_gradient(x):
    return x


@spoil_gradient.vjp
def _(primal, cotangent, output):
    return cotangent * float("nan")
