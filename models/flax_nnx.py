"""Imports Flax NNX, which up to 0.12.12 needs a private name that JAX 0.12 no longer has."""

from jax._src import tree_util


class _PytreeTypes:
    """Answers the one question that Flax puts to the registry."""

    def __contains__(self, kind: type) -> bool:
        return tree_util.default_registry.is_node(kind)


vars(tree_util).setdefault("_registry", _PytreeTypes())

from flax import nnx  # noqa: E402

__all__ = ["nnx"]
