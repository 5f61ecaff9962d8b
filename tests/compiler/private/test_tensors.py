import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from stagecut.compiler.private import tensors


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_view_shares_its_memory_and_version_with_its_base(device):
    base, other = torch.ones(4, device=device), torch.ones(4, device=device)
    view = base[1:].add_(1)
    assert (tensors.version_of(base), tensors.version_of(other)) == (1, 0)
    assert tensors.base_of(view) is base
    assert tensors.base_of(base) is None
    assert tensors.storage_id(view) == tensors.storage_id(base) != tensors.storage_id(other)


def test_a_sparse_tensor_gives_its_values_as_they_are():
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], check_invariants=True)
    assert tensors.sparse_values(sparse).tolist() == [1, 2]
    assert tensors.storage_id(sparse) == id(sparse)


def test_hooks_run_on_the_tensor_that_is_given_their_table():
    old, new, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    old.register_hook(lambda gradient: 3 * gradient)
    old.register_post_accumulate_grad_hook(lambda each: seen.append(each.grad.item()))
    tensors.set_gradient_hooks(new, tensors.gradient_hooks(old))
    tensors.set_post_accumulate_hooks(new, tensors.post_accumulate_hooks(old))
    new.sum().backward()
    assert seen == [3]


def test_autograd_numbers_its_nodes_and_tells_which_will_run():
    a, b, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    earlier, first = a.exp(), tensors.next_node_number()
    product = a * b
    assert tensors.node_number(earlier.grad_fn) < first <= tensors.node_number(product.grad_fn)
    leaves = [node for node, _ in product.grad_fn.next_functions]
    product.register_hook(lambda _: seen.extend(map(tensors.will_execute, leaves)))
    product.backward(inputs=[a], retain_graph=True)
    assert seen == [True, False]
    with pytest.raises(RuntimeError, match="leaf"):
        torch.autograd.grad(product, a)


def test_lists_and_trees_of_tensors():
    targets = [torch.zeros(2, dtype=torch.bfloat16)]
    tensors.foreach_copy_(targets, [torch.tensor([3.0, 4.0])])
    tensors.foreach_mul_(targets, torch.tensor(2.0))
    (norm,) = tensors.foreach_norm(targets, 2.0, dtype=torch.float32)
    assert (norm.item(), norm.dtype) == (10, torch.float32)
    assert tensors.tree_leaves(tensors.tree_map_only(int, str, {"a": [1, (2.0,)]})) == ["1", 2.0]


def edit_distributed_tensors():
    mesh = init_device_mesh("cpu", (2,))
    half, full = (
        DTensor.from_local(torch.ones(2, dtype=each), mesh, [Shard(0)]) for each in (torch.half, None)
    )
    tensors.local_of(full).mul_(2)
    half.data = full
    tensors.adopt_part(half, full)
    like = tensors.distributed_like(torch.ones(2), half)
    total = (half + like).full_tensor()
    return total.tolist(), total.dtype


def test_a_distributed_tensor_can_be_given_another_part(ranks):
    assert ranks.run(2, edit_distributed_tensors) == [([3, 3, 3, 3], torch.float32)] * 2


def test_a_function_runs_as_the_backward_pass_ends():
    leaf, seen = torch.ones(1, requires_grad=True), []
    doubled = leaf * 2
    doubled.register_hook(lambda _: tensors.after_backward(lambda: seen.append(leaf.grad.item())))
    doubled.backward()
    assert seen == [2]
