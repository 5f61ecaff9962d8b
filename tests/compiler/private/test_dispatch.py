import logging

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from stagecut.compiler.private import dispatch


class Kernels(dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


class Calls(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return "mode"


class Subclass(torch.Tensor):
    pass


def test_modes_see_kernels_until_they_are_turned_off():
    x = torch.ones(1)
    with Kernels() as mode:
        assert dispatch.count_dispatch_modes() == 1
        x.add_(x)
        for context in (dispatch.no_torch_dispatch, dispatch.no_dispatch_modes):
            with context():
                x.neg()
    (kernel,) = mode.seen
    assert isinstance(kernel, dispatch.OpOverload)
    assert isinstance(kernel.overloadpacket, dispatch.OpOverloadPacket)
    assert dispatch.is_operator(kernel)
    assert not dispatch.is_operator(torch.add)
    assert dispatch.schema_of(kernel).arguments[0].alias_info.is_write


def test_torch_functions_can_be_turned_off():
    x = torch.ones(1).as_subclass(Subclass)
    assert dispatch.is_torch_function_enabled()
    with dispatch.no_subclass_torch_function():
        assert type(x.neg()) is torch.Tensor
        assert not dispatch.is_torch_function_enabled()
    with Calls():
        with dispatch.no_subclass_torch_function():
            assert x.neg() == "mode"
        with dispatch.no_torch_function():
            assert type(x.neg()) is torch.Tensor
    assert dispatch.TensorBase.neg is torch.Tensor.neg


def test_fake_tensors_refuse_what_needs_values(caplog):
    logger = logging.getLogger(dispatch.FAKE_TENSOR_LOGGER)
    logger.addHandler(caplog.handler)
    with dispatch.FakeTensorMode() as mode:
        x = torch.ones(2, 3)
        with pytest.raises(dispatch.DataDependentOutputException):
            x.sum().item()
        with pytest.raises(dispatch.DynamicOutputShapeException):
            x.nonzero()
        with pytest.raises(RuntimeError):
            x @ x
        with dispatch.unset_fake_temporarily():
            assert type(torch.ones(1)) is torch.Tensor
    logger.removeHandler(caplog.handler)
    assert dispatch.FAKE_TENSOR_LOGGER in [record.name for record in caplog.records]
    with dispatch.in_kernel_invocation_manager(mode):
        assert x.device.type == "meta"
    dispatch.mark_as_parameter(x)
    assert type(x) is dispatch.FakeTensor
    assert isinstance(x, torch.nn.Parameter)


def test_transforms_and_the_gradient_mode_show():
    seen, x = [], torch.ones(1)
    torch.vmap(lambda each: seen.extend([dispatch.is_transforming(), dispatch.is_transformed(each)]) or each)(
        x
    )
    with forward_ad.dual_level():
        seen.append(dispatch.is_transforming())
    with torch.no_grad():
        dispatch.set_grad_enabled(True)
        seen.append(torch.is_grad_enabled())
    assert seen == [True] * 4
    assert not dispatch.is_transforming()
    assert not dispatch.is_transformed(x)


def test_the_compiler_leaves_alone_what_it_is_told_to():
    graphs, hidden = [], dispatch.uncompiled(lambda x: x.cos())
    dispatch.keep_from_compiler(Subclass)

    @torch.compile(backend=lambda graph, _: graphs.append(graph.code) or graph)
    def function(x, y):
        return hidden(x).sin(), y.tan()

    function(torch.ones(1), torch.ones(1).as_subclass(Subclass))
    assert [name for name in ("sin", "cos", "tan") if f".{name}(" in "".join(graphs)] == ["sin"]
