from torch.fx import Graph

from stepgraph._compat.graphs import is_erased


def test_a_node_knows_that_it_was_erased():
    graph = Graph()
    node = graph.placeholder("x")
    assert not is_erased(node)
    graph.erase_node(node)
    assert is_erased(node)
