import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.fusions import Net, assert_equals_eager


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    ("window", "padding", "size"),
    [(7, 3, (16, 16)), (3, 1, (9, 12)), (2, 1, (7, 8)), ((3, 4), (0, 2), (10, 9))],
)
def test_a_narrow_stem_folds_its_pixels_into_channels(window, padding, size, device):
    model = Net(lambda m, x: m.stem(x), stem=nn.Conv2d(3, 8, window, 2, padding))
    program = assert_equals_eager(
        model, {"x": torch.randn(2, 3, *size)}, P.ChannelsLast(), device=device
    )
    assert program.op_counts()["pixel_unshuffle"] == 2


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    ("layer", "size", "is_linear"),
    [
        (nn.Conv2d(3, 8, (3, 2), (3, 2)), (10, 9), True),
        (nn.Conv2d(3, 8, 4, 3), (8, 8), False),
        (nn.Conv3d(3, 8, (2, 2, 4), (2, 2, 4), bias=False), (4, 6, 8), True),
        (nn.Conv1d(1, 8, 5, 5), (21,), True),
        (nn.Conv2d(3, 8, 4, 4, padding=1), (8, 8), False),
        (nn.Conv2d(3, 8, 3, 3, dilation=2), (9, 9), False),
        (nn.Conv2d(3, 6, 4, 4, groups=3), (8, 8), False),
        (nn.Conv2d(8, 8, 4, 4), (8, 8), False),
    ],
)
def test_patches_of_few_channels_go_through_a_linear_layer(layer, size, is_linear):
    model, shape = Net(lambda m, x: m.stem(x * m.gain), stem=layer), (layer.in_channels, *size)
    model.gain = nn.Parameter(torch.ones(()))
    feed, other = ({"x": torch.randn(rows, *shape)} for rows in (2, 3))
    program = assert_equals_eager(model, feed, P.ChannelsLast(), other_feeds=[other])
    assert program.op_counts()["linear"] == is_linear


@pytest.mark.slow
def test_dense_1d_convolutions_in_half_precision_have_channels_last(device):
    layers = nn.Conv1d(8, 16, 3, 2, 2, 3), nn.GELU(), nn.Conv1d(16, 16, 3, groups=16)
    model = Net(lambda m, x: m.layers(x), layers=nn.Sequential(*layers))
    forward = sg.export(model, {"x": torch.randn(2, 8, 21)}, dynamic={"x": ["n", None, "length"]})
    assert not forward.apply(P.ChannelsLast()).op_counts()["conv2d"]
    program = forward.apply(*P.training(P.Sgd(0.1), precision="bf16"))
    assert program.op_counts()["conv2d"] == program.op_counts()["conv1d"] == 1
    sg.testing.assert_matches_baseline(program, [{"x": torch.randn(3, 8, 30)}], device=device)


def residual_net():
    def function(m, x):
        x = F.max_pool2d(m.first(m.stem(x)).relu(), 3, 2, 1)
        x = (m.second(m.conv(x)) + x).relu()
        return m.third(m.up(x)) + m.fourth(F.interpolate(x, scale_factor=2))

    norms = {name: nn.BatchNorm2d(8) for name in ("first", "second", "third", "fourth")}
    layers = {"stem": nn.Conv2d(5, 8, 3), "conv": nn.Conv2d(8, 8, 3, padding=1, groups=2)}
    return Net(function, up=nn.ConvTranspose2d(8, 8, 2, 2), **layers, **norms)


def test_batch_norms_take_in_the_add_the_relu_and_the_pool(device):
    feed, other = {"x": torch.randn(4, 5, 9, 9)}, {"x": torch.randn(3, 5, 9, 9)}
    passes = P.FuseBatchNorm(), P.ChannelsLast()
    counts = assert_equals_eager(
        residual_net(), feed, *passes, device=device, other_feeds=[other]
    ).op_counts()
    assert counts["fused_batch_norm"] == 4
    assert not {"batch_norm", "relu", "max_pool2d"} & counts.keys()


@pytest.mark.parametrize(("factor", "stays"), [((2, 4), False), (1.5, True)])
def test_upsampling_by_a_power_of_two_repeats_the_pixels(factor, stays):
    model = Net(lambda m, x: F.interpolate(m.conv(x), scale_factor=factor), conv=nn.Conv2d(8, 8, 1))
    sizes, other = {"x": ["n", None, "height", None]}, {"x": torch.randn(3, 8, 6, 3)}
    options = {} if stays else {"dynamic": sizes, "other_feeds": [other]}
    program = assert_equals_eager(
        model, {"x": torch.randn(2, 8, 4, 3)}, P.ChannelsLast(), **options
    )
    assert program.op_counts()["upsample_nearest2d"] == stays


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    ("size", "options", "window"),
    [
        ((1, 1), {"kernel_size": 3, "padding": 1}, (1, 1)),
        ((2, 9), {"kernel_size": 7, "padding": 3, "groups": 8}, (3, 7)),
        ((6, 7), {"kernel_size": 3, "padding": 6, "dilation": 6}, (1, 3)),
        ((2, 1), {"kernel_size": 3, "padding": 1, "stride": 2}, (3, 1)),
        ((1, 1), {"kernel_size": 4, "padding": 2}, (2, 2)),
    ],
)
def test_a_window_loses_the_rim_that_only_covers_padding(size, options, window):
    model = Net(lambda m, x: m.conv(x), conv=nn.Conv2d(8, 8, **options))
    program = assert_equals_eager(model, {"x": torch.randn(2, 8, *size)}, P.ChannelsLast())
    (call,) = program._body.graph.find_nodes(
        op="call_function", target=torch.ops.aten.conv2d.default
    )
    assert sg.ir.tensor_type(call.args[1]).shape[2:] == window


def test_batch_norm_in_eval_mode_is_left_alone():
    program = sg.export(residual_net().eval(), {"x": torch.randn(4, 5, 9, 9)}).apply(
        P.FuseBatchNorm()
    )
    assert "nothing to do" in program.history[-1]


def test_weights_are_stored_channels_last_and_read_as_the_model_has_them(device):
    model = residual_net()
    forward = sg.export(model, {"x": torch.randn(4, 5, 9, 9)})
    program = forward.apply(*P.training(P.Lamb(1e-2), precision="bf16"))
    exe = sg.Executor(program, device=device)
    assert exe._storage.tensors["conv.weight@bf16"].is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(exe.state_dict(), model.state_dict(), check_device=False)
    report = sg.compare(program, device=device)
    assert report, report


def test_one_batch_norm_on_two_branches_that_are_added(device):
    model = Net(lambda m, x: (m.bn(x) + m.bn(x.sin())).relu(), bn=nn.BatchNorm2d(8))
    feed = {"x": torch.randn(3, 8, 4, 4)}
    counts = assert_equals_eager(model, feed, P.FuseBatchNorm(), device=device).op_counts()
    assert (counts["fused_batch_norm"], counts["relu"]) == (2, 0)


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    "norm",
    [
        lambda: nn.InstanceNorm2d(8, affine=True),
        lambda: nn.BatchNorm2d(8),
        lambda: nn.BatchNorm2d(8).eval(),
        lambda: nn.GroupNorm(2, 8),
    ],
    ids=["instance", "batch", "frozen batch", "group"],
)
@pytest.mark.parametrize("shape", [(1, 5, 9, 9), (1, 5, 3, 9), (2, 5, 9, 3)], ids=str)
@pytest.mark.parametrize("fusion", [[], [P.FuseBatchNorm()]], ids=["unfused", "fused"])
def test_norms_have_the_right_gradient_where_a_size_of_1_leaves_the_layout_open(
    norm, shape, fusion, device
):
    layers = {"first": nn.Conv2d(5, 8, 3), "norm": norm(), "second": nn.Conv2d(8, 4, 1)}
    model = Net(lambda m, x: m.second(m.norm(m.first(x))), **layers)
    feed, passes = {"x": torch.randn(shape)}, (*fusion, P.ChannelsLast())
    for backend in ("reference", "lowered"):
        assert_equals_eager(model, feed, *passes, device=device, backend=backend)


def test_a_3d_pool_over_the_channels_of_images(device):
    model = Net(lambda m, x: F.max_pool3d(m.conv(x), (2, 1, 1)), conv=nn.Conv2d(3, 8, 3))
    passes = P.ChannelsLast(), P.Simplify()
    assert_equals_eager(model, {"x": torch.randn(4, 3, 6, 6)}, *passes, device=device)


def test_a_dynamic_image_may_shrink_to_one_pixel_at_any_batch():
    layers = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 2, 3, 2, 1))
    model, sizes = Net(lambda m, x: m.layers(x), layers=layers), {"x": ["n", None, "h", "w"]}
    others = [{"x": torch.randn(3, 3, side, side)} for side in (4, 2, 1)]
    feed = {"x": torch.randn(4, 3, 16, 16)}
    assert_equals_eager(model, feed, P.ChannelsLast(), dynamic=sizes, other_feeds=others)
