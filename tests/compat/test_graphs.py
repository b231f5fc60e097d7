import torch
from torch.fx import Graph

from stepgraph._compat.graphs import is_erased, set_arguments


def test_a_node_knows_that_it_was_erased():
    graph = Graph()
    node = graph.placeholder("x")
    assert not is_erased(node)
    graph.erase_node(node)
    assert is_erased(node)


def test_new_arguments_know_their_user():
    graph = Graph()
    x, y, node = graph.placeholder("x"), graph.placeholder("y"), graph.call_function(torch.add)
    set_arguments(node, (x,), {"other": y})
    assert (node.args, node.kwargs) == ((x,), {"other": y})
    assert list(x.users) == list(y.users) == [node]
