"""Traversal of nested containers."""

import collections
import operator

import torch

from torchswarm.trees import flatten_tree, map_tree

Pair = collections.namedtuple("Pair", ["first", "second"])


def test_map_tree_combines_leaves_and_keeps_container_types():
    tree = collections.OrderedDict(a=[1, (2,)], b=Pair(3, {"c": 4}), shape=torch.Size([5]))
    result = map_tree(operator.add, tree, tree)
    assert flatten_tree(result) == [2, 4, 6, 8, 10]
    assert flatten_tree(tree) == [1, 2, 3, 4, 5]
    assert type(result) is collections.OrderedDict
    assert [type(child) for child in result.values()] == [list, Pair, torch.Size]


def test_map_tree_keeps_return_types_of_torch():
    assert map_tree(torch.neg, torch.tensor([1, 3]).max(0)).values == -3
