"""Names the leaves of a tree of weights, be it dictionaries, lists or Flax NNX modules."""

from typing import Any

import jax

from hloserve.common.errors import HloserveError


class WeightTree:
    """`leaves` holds each distinct leaf once, so a weight that is shared is stored once."""

    def __init__(self, tree: Any) -> None:
        with_paths, self._structure = jax.tree.flatten_with_path(tree)
        self.leaves: dict[str, Any] = {}
        self._names: list[str] = []
        known: dict[int, str] = {}
        for path, leaf in with_paths:
            if path and path[-1] == jax.tree_util.GetAttrKey("value"):
                path = path[:-1]  # the inside of an NNX variable
            name = jax.tree_util.keystr(path, simple=True, separator=".") or "weight"
            name = known.setdefault(id(leaf), name)
            if self.leaves.setdefault(name, leaf) is not leaf:
                raise HloserveError(f"two weights are both named {name}; rename one")
            self._names.append(name)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: leaf.shape for name, leaf in self.leaves.items()}

    def with_leaves(self, leaves: dict[str, Any]) -> Any:
        return jax.tree.unflatten(self._structure, [leaves[name] for name in self._names])
