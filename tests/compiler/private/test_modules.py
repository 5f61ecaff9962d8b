import torch
from torch import nn

from stagecut.compiler.private import modules


def test_the_tables_are_the_ones_that_a_module_reads():
    module, weight, buffer, child = nn.Module(), nn.Parameter(torch.ones(1)), torch.ones(1), nn.ReLU()
    for key, table, value in [
        (modules.PARAMETERS, modules.parameters_of(module), weight),
        (modules.BUFFERS, modules.buffers_of(module), buffer),
        (modules.CHILDREN, modules.children_of(module), child),
    ]:
        table[f"in{key}"] = value
        assert vars(module)[key] is table
        assert getattr(module, f"in{key}") is value
    assert (*module.parameters(), *module.buffers(), *module.children()) == (weight, buffer, child)
    module.register_buffer("cache", buffer, persistent=False)
    assert modules.non_persistent_of(module) == vars(module)[modules.NON_PERSISTENT] == {"cache"}


def test_each_kind_of_hook_is_in_its_table():
    kinds = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
    for kind, key in zip(kinds, modules.HOOK_TABLES, strict=True):
        module = nn.ReLU()
        assert not modules.has_hooks(module)
        handle = getattr(module, f"register_{kind}")(print)
        assert vars(module)[key] == {handle.id: print}
        assert modules.has_hooks(module)
        assert modules.has_forward_hooks(module) == ("forward" in kind)
        assert modules.backward_hooks(module) == [print] * ("backward" in kind)
    assert modules.forward_hooks(module) is vars(module)[modules.FORWARD_HOOKS]
    assert modules.forward_pre_hooks(module) is vars(module)[modules.FORWARD_PRE_HOOKS]
    before, after = modules.global_forward_hooks()
    with nn.modules.module.register_module_forward_pre_hook(print) as first:
        assert before[first.id] is print
    with nn.modules.module.register_module_forward_hook(print) as second:
        assert after[second.id] is print


def test_a_call_and_a_conversion_can_be_taken_over():
    module, seen = nn.Identity(), []
    module.register_forward_hook(lambda _, args, result: result + 1)
    vars(module)[modules.CALL] = lambda x: 10 * modules.hooked_forward(module)(x)
    assert module(1) == modules.base_call(module)(1) == 20
    vars(module)[modules.CONVERT] = lambda convert: seen.append(convert(torch.ones(1)).dtype)
    module.to(torch.float16)
    module.double()
    assert seen == [torch.float16, torch.float64]


def test_compiled_modules_and_dropout_layers_are_recognised():
    module = nn.ReLU()
    assert modules.children_of(torch.compile(module, backend="eager")) == {modules.COMPILED_CHILD: module}
    assert all(issubclass(each, modules.Dropout) for each in (nn.Dropout, nn.Dropout2d, nn.AlphaDropout))
