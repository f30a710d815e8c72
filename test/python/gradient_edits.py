"""What training loops do to gradients, written for any model in plain torch."""

import torch

from twin_models import noise

MEASURES = {
    "sum of squares": lambda gradients: sum(g.square().sum() for g in gradients).sqrt().item(),
    "norms": lambda gradients: sum(g.data.norm(2).item() ** 2 for g in gradients) ** 0.5,
    "stacked norms": lambda gradients: torch.stack([g.norm() for g in gradients]).norm().item(),
    "joined": lambda gradients: torch.cat([g.flatten() for g in gradients]).norm().item(),
    "largest": lambda gradients: max(g.abs().max().item() for g in gradients),
    "magnitudes": lambda gradients: sum(g.abs().sum().item() for g in gradients),
}

EDITS = {
    "halve": lambda gradient: gradient.mul_(0.5),
    "negate": lambda gradient: gradient.neg_(),
    "divide the data": lambda gradient: gradient.data.div_(4),
    "scale by a tensor": lambda gradient: gradient.mul_(torch.tensor(1.5, device=gradient.device)),
    "scale by zero": lambda gradient: gradient.mul_(0),
    "zero": lambda gradient: gradient.zero_(),
    "clamp one side": lambda gradient: gradient.clamp_(min=-0.125),
    "drop what is not finite": lambda gradient: gradient.nan_to_num_(0, 0, 0),
}


def halve(parameter):
    parameter.grad.mul_(0.5)


HOOKS = {
    "on the weight": lambda tables: tables.weight.register_hook(lambda g: g.clamp(-0.5, 0.5)),
    "after accumulation": lambda tables: tables.weight.register_post_accumulate_grad_hook(halve),
    "on the output": lambda tables: tables.register_forward_hook(lambda *call: call[2] * 2),
}


def assign_each(function):
    def assign(model):
        for parameter in model.dense_parameters():
            if parameter.grad is not None:
                parameter.grad = function(parameter.grad)

    return assign


def assign_to_weight(function):
    def assign(model):
        model.tables.weight.grad = function(model.tables.weight)

    return assign


def average_in_a_bucket(model):
    """As an all-reduce by hand does, with a rank whose gradient is zero."""
    gradients = [each.grad for each in model.dense_parameters() if each.grad is not None]
    bucket = torch.cat([each.flatten() for each in gradients]) / 2
    for gradient, part in zip(gradients, bucket.split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(part.view_as(gradient))


def put_aside_and_back(model):
    parameters = model.dense_parameters()
    kept = [None if each.grad is None else each.grad.clone() for each in parameters]
    model.zero_grad()
    for parameter, gradient in zip(parameters, kept, strict=True):
        parameter.grad = gradient


ASSIGNMENTS = {
    "itself": assign_each(lambda gradient: gradient),
    "a multiple": assign_each(lambda gradient: gradient / 2),
    "a function": assign_each(torch.tanh),
    "a unit vector": assign_each(lambda gradient: gradient / (gradient.norm() + 1)),
    "shifted": assign_each(lambda gradient: gradient + 0.25),
    "zeros": assign_each(torch.zeros_like),
    "ones": assign_each(torch.ones_like),
    "none": assign_each(lambda _: None),
    "noise to the weight": assign_to_weight(lambda weight: noise(0, weight)),
    "none to the weight": assign_to_weight(lambda _: None),
    "a bucket": average_in_a_bucket,
    "put aside": put_aside_and_back,
}
