"""What the tests of ExpertParallel run on their ranks, which need not import transformers."""

import torch.distributed as dist

import stepgraph as sg


def mean_gradients(programs, batches, device):
    """For each program: the gradients' means over the ranks, and how many weights it stores."""
    results = []
    for program in programs:
        exe = sg.Executor(program, device=device, backend="reference")
        found = exe.run(batches[dist.get_rank()], [f"{name}@GRAD" for name in program.parameters])
        means = {}
        for name, gradient in found.items():
            dist.all_reduce(share := gradient.cpu() / dist.get_world_size())
            means[name.removesuffix("@GRAD")] = share
        weights = (x for name, x in exe._storage.tensors.items() if name[0] != "@")
        results.append((means, sum(x.numel() for x in weights)))
    return results


def trained(program, batches, load=None, save=None):
    exe = sg.Executor(program, device="cpu")
    if load:
        exe.load(load)
    for batch in batches[exe.data_rank :: exe.data_size]:
        exe.run(batch)
    if save:
        exe.save(save)
    return exe.state_dict()


def compared(program, batches):
    report = sg.compare(program, batches, device="cpu")
    return report.ok, str(report)
