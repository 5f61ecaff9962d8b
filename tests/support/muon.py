"""What Muon must give, from torch's own optimizers on whole matrices."""

import torch


class Unsharded:
    """torch.optim.Muon on a view of each named matrix or expert, and torch.optim.AdamW on the rest."""

    def __init__(self, model, matrices, stacked=(), adamw=None, **options):
        self.parameters, self.stacked = dict(model.named_parameters()), stacked
        self.views = {name: self.matrices_in(name, self.parameters[name].detach()) for name in matrices}
        rest = [each for name, each in self.parameters.items() if name not in matrices]
        views = [view for each in self.views.values() for view in each]
        self.optimizers = [
            *([torch.optim.Muon(views, **options)] if views else []),
            torch.optim.AdamW(rest, **(adamw or {"lr": options["lr"], "weight_decay": 0.1})),
        ]

    def matrices_in(self, name, tensor):
        return [each.flatten(1) for each in (tensor.unbind() if name in self.stacked else [tensor[:]])]

    def step(self, whole_gradients):
        """Returns how many matrices it orthogonalised."""
        for name, gradient in whole_gradients.items():
            self.parameters[name].grad = gradient
            for index, view in enumerate(self.views.get(name, ())):
                view.grad = None if gradient is None else self.matrices_in(name, gradient)[index]
        for optimizer in self.optimizers:
            optimizer.step()
        return sum(view.grad is not None for views in self.views.values() for view in views)


def hidden_matrices(model):
    """Chosen by this model family's names, apart from the compiler's roles."""
    others = ("embed", "wte", "wpe", "shared", "lm_head", "router", ".gate.", "bias")
    return [n for n, p in model.named_parameters() if p.dim() > 1 and not any(word in n for word in others)]
