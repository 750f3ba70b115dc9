import pytest

from tests.support import Workbench, graph_def_of, tf1


class PruningWorkbench(Workbench):
    """Drops the unused nodes, such as a sparse tensor's shape, which a frozen graph would have as outputs."""

    def frozen(self, function, dialect="v2", **specs):
        graph_def = graph_def_of(function, dialect, **specs)
        outputs = [node.name for node in graph_def.node if node.op == "Identity" and node.name[1:].isdigit()]
        return self.save(tf1.graph_util.extract_sub_graph(graph_def, outputs))


@pytest.fixture
def bench(tmp_path):
    return PruningWorkbench(tmp_path)
