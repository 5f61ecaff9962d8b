import torch
from torch._dynamo import config as dynamo
from torch._functorch import config as functorch

from stagecut.passes import private


def test_compiled_code_notices_a_later_hook_and_stops_at_the_limit():
    module, graphs = torch.nn.Tanh(), []
    function = torch.compile(lambda x: module(x) + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    with private.compiler_settings(2):
        assert dynamo.recompile_limit == 2
        assert function(torch.zeros(())) == 1
        module.register_forward_hook(lambda _, args, result: result + 1)
        assert function(torch.zeros(())) == 2
        function(torch.zeros((), dtype=torch.float64))
    assert len(graphs) == 2


def test_the_eager_backend_asks_the_partitioner():
    from functorch.compile import default_partition

    asked, x = [], torch.ones(2, requires_grad=True)

    def partition(*args, **kwargs):
        asked.append(functorch.aggressive_recomputation)
        return default_partition(*args, **kwargs)

    with private.recomputing_freely():
        torch.compile(lambda x: x.sin().sum(), backend=private.eager_backend(partition))(x).backward()
    assert asked == [True]
    assert torch.equal(x.grad, x.cos())
