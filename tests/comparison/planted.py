"""A small model with a bit of everything, and passes that claim to optimize it but are wrong."""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ir.body import Table
from stepgraph._ir.builtin import grad
from stepgraph._ir.nodes import info, items
from stepgraph._ir.op import op_name, set_argument

aten = torch.ops.aten


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 16)
        self.batch_norm = nn.BatchNorm1d(16)
        self.drop = nn.Dropout(0.25)
        self.norm = nn.LayerNorm(16)
        self.last = nn.Linear(16, 4, bias=False)
        self.temperature = torch.linspace(0.5, 1.5, 4)

    def forward(self, x, label):
        hidden = F.gelu(self.batch_norm(self.first(x)))
        hidden = self.norm(hidden + self.drop(hidden))
        logits = self.last(hidden) * self.temperature
        loss = F.cross_entropy(logits, label, reduction="sum") / x.shape[0]
        return {"loss": loss, "logits": logits}


def net_batch(rows=8):
    return {"x": torch.randn(rows, 6), "label": torch.randint(4, (rows,))}


@functools.cache
def net_program():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return sg.export(Net(), net_batch())


def find(draft, op, index=0):
    return [node for node in draft.step.nodes if op_name(node.target) == op][index]


def every(draft, op):
    return [node for node in draft.step.nodes if op_name(node.target) == op]


@dataclass(frozen=True)
class SplitAdd(sg.Pass):
    """Right, but rounds otherwise: a + b is (a/4 + b) + 3a/4."""

    def rewrite(self, draft):
        for node, found in (sg.Pattern.any("a") + sg.Pattern.any("b")).find(draft.step):
            if draft.type_of(node).dtype.is_floating_point:
                draft.replace(node, draft.emit(lambda a, b: a / 4 + b + a * 0.75, *found.values()))


@dataclass(frozen=True)
class SpellOutLinear(sg.Pass):
    """Right: linear is a matmul and an add."""

    def rewrite(self, draft):
        def spelled(x, weight, bias=None):
            return x @ weight.t() if bias is None else x @ weight.t() + bias

        for node in every(draft, "linear"):
            draft.replace(node, draft.emit(spelled, *node.args))
        draft.prune()


BUGS = {}  # name -> (pass, where it goes)


def planted(place):
    def register(rewrite):
        name = rewrite.__name__.title().replace("_", "")
        wrong = type(name, (sg.Pass,), {"rewrite": lambda self, draft: rewrite(draft)})
        BUGS[name] = wrong(), place
        return rewrite

    return register


def with_bug(name, precision):
    """The program with the bug among passes that are right. `None` plants none."""
    wrong, place = BUGS.get(name, (None, None))
    defining = [P.Backward()] if precision == "fp32" else [P.Amp(precision), P.Backward()]
    defining += [P.LossScale(init=256.0)] * (precision == "fp16")
    defining += [P.GradientMerge(2), P.AllReduce(), P.ClipByGlobalNorm(0.05), P.Lamb(1e-2)]
    # FuseOptimizer builds the merge anew, and would mend a bug in it.
    fuse = "unfused" if place == "unfused" else P.FuseOptimizer()
    passes = ["forward", SplitAdd(), SpellOutLinear(), *defining, "backward", fuse, "fused"]
    return net_program().apply(
        *(wrong if p == place else p for p in passes if p == place or not isinstance(p, str))
    )


# In the forward


@planted("forward")
def drops_a_bias(draft):
    set_argument(find(draft, "layer_norm"), "bias", None)


@planted("forward")
def adds_a_bias_twice(draft):  # it is zero at the start
    node = find(draft, "layer_norm")
    draft.replace(node, draft.emit(lambda y, b: y + b.detach(), node, draft.read("norm.bias")))


@planted("forward")
def changes_an_epsilon(draft):
    set_argument(find(draft, "layer_norm"), "eps", 1e-3)


@planted("forward")
def approximates_gelu(draft):
    set_argument(find(draft, "gelu"), "approximate", "tanh")


@planted("forward")
def loses_the_residual(draft):
    node = find(draft, "layer_norm").args[0]
    draft.replace(node, node.args[1])


@planted("forward")
def bakes_in_the_batch_size(draft):
    find(draft, "div").update_arg(1, 8)


@planted("forward")
def bakes_in_a_shape(draft):
    node = find(draft, "gelu")
    draft.replace(node, draft.emit(aten.reshape.default, node, [8, 16]))


@planted("forward")
def loses_a_dropout(draft):
    node = find(draft, "dropout")
    draft.replace(items(node)[0], node.args[0])


@planted("forward")
def changes_a_dropout(draft):
    set_argument(find(draft, "dropout"), "p", 0.2)


@planted("forward")
def adds_a_dropout(draft):
    node = find(draft, "gelu")
    draft.replace(node, draft.emit(F.dropout, node, 0.25))


@planted("forward")
def shares_a_dropout_mask(draft):
    node = find(draft, "dropout")
    shared = draft.emit(lambda x: x * F.dropout(torch.ones(16), 0.25), node.args[0])
    draft.replace(items(node)[0], shared)


@planted("forward")
def loses_a_buffer_write(draft):
    del draft.table(Table.WRITES)["batch_norm.running_var"]


@planted("forward")
def changes_an_initial_value(draft):
    values = draft.body.values
    values["batch_norm.running_mean"] = values["batch_norm.running_mean"] + 1e-3


@planted("forward")
def changes_a_constant(draft):
    values = draft.body.values
    (name,) = (name for name in values if "constant" in name or "temperature" in name)
    values[name] = values[name] * 1.001


@planted("forward")
def folds_a_parameter(draft):
    draft.replace(draft.read("norm.weight"), draft.emit(aten.clone, torch.ones(16)))


# In the gradients


@planted("forward")
def detaches_a_branch(draft):
    node = find(draft, "layer_norm").args[0]
    with draft.before(node):
        node.update_arg(0, draft.emit(aten.detach, node.args[0]))


@planted("forward")
def redraws_dropout_for_the_gradient(draft):
    first = find(draft, "dropout")
    with draft.step.inserting_after(first):
        again = draft.step.node_copy(first)
    value, redrawn = items(first)[0], draft.results(again)[0]
    draft.replace(value, draft.emit(lambda a, b: a.detach() + (b - b.detach()), value, redrawn))


@planted("backward")
def scales_an_inner_gradient(draft):
    backward = next(
        user
        for user in find(draft, "gelu").users
        if user.target is grad and user.args[0].target is aten.gelu.default
    )
    node = items(backward)[0]
    draft.replace(node, draft.emit(aten.mul, node, 1.01))


@planted("backward")
def swaps_two_gradients(draft):
    one, other = (find(draft, "lamb", index) for index in (4, 5))  # the layer norm's
    first, second = one.args[0], other.args[0]
    one.update_arg(0, second)
    other.update_arg(0, first)


@planted("backward")
def misreports_a_gradient(draft):
    node = draft.outputs["last.weight@GRAD"]
    with draft.before(node):
        draft.outputs["last.weight@GRAD"] = draft.emit(aten.neg, node)


@planted("unfused")
def overwrites_the_merge(draft):
    node = find(draft, "accumulate", -1)
    with draft.before(node):
        node.update_arg(1, draft.emit(torch.zeros_like, node.args[1]))


@planted("unfused")
def never_clears_the_merge(draft):
    draft.table(Table.ALWAYS)["last.weight@merged"] = draft.table(Table.WRITES)[
        "last.weight@merged"
    ]


@planted("backward")
def assumes_a_full_window(draft):  # wrong only in a flush
    node = next(node for node in draft.step.nodes if info(node).name == "@mean")
    draft.replace(node, draft.emit(torch.full_like, node, 0.5))


@planted("fused")
def updates_too_often(draft):
    draft.body.every = 1


@planted("backward")
def loosens_the_clip(draft):
    set_argument(find(draft, "clip_factor"), "max_norm", 0.0505)


# In the update


@planted("backward")
def changes_a_beta(draft):
    for node in every(draft, "lamb"):
        set_argument(node, "betas", (0.9, 0.99))


@planted("backward")
def loses_the_weight_decay(draft):
    set_argument(find(draft, "lamb"), "weight_decay", 0.0)


@planted("backward")
def freezes_the_bias_correction(draft):
    zero = draft.emit(torch.zeros_like, draft.updates_applied)
    for node in every(draft, "lamb"):
        set_argument(node, "step", zero)


@planted("backward")
def bakes_in_the_learning_rate(draft):
    rate = draft.emit(torch.full_like, draft.read("@lr"), 1e-2)
    for node in every(draft, "lamb"):
        set_argument(node, "lr", rate)


@planted("fused")
def counts_skipped_updates(draft):
    draft.table(Table.ALWAYS)["@step"] = draft.table(Table.UPDATES).pop("@step")


@planted("fused")
def loses_the_step_count(draft):
    del draft.table(Table.UPDATES)["@step"]


@planted("fused")
def changes_the_fused_epsilon(draft):
    find(draft, "distributed_fused_lamb").update_kwarg("eps", 1e-5)


# In the collectives


@planted("backward")
def loses_a_reduction(draft):
    node = find(draft, "all_reduce", -1)
    draft.replace(node, node.args[0])


@planted("backward")
def sums_where_it_should_average(draft):
    for node in every(draft, "all_reduce"):
        set_argument(node, "mean", False)


@planted("backward")
def clips_by_the_local_norm(draft):
    norm = find(draft, "clip_factor").args[0]
    norm.update_arg(0, [reduced.args[0] for reduced in norm.args[0]])


@planted("fused")
def sums_a_bucket(draft):
    find(draft, "reduce_scatter").update_arg(3, False)


NEED_RANKS = ["LosesAReduction", "SumsWhereItShouldAverage", "ClipsByTheLocalNorm", "SumsABucket"]
