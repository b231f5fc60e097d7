import warnings

import torch

from stepgraph._compat.hooks import finish_step, has_pre_step_hooks


def test_hooks_are_found_and_a_scheduler_takes_the_step_as_made():
    optimizer, calls = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]), []
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.register_step_post_hook(lambda *given: calls.append(given))
    finish_step(optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()
    optimizer.step()
    assert calls[0] == calls[1]
    assert not has_pre_step_hooks(optimizer)
    optimizer.register_step_pre_hook(print)
    assert has_pre_step_hooks(optimizer)
