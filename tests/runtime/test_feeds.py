import numpy
import pytest
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.models import Mlp, mlp_batch
from tests.support.updates import assert_same_bits, state_of

X, LABEL = torch.ones(6, 4), torch.zeros(6, dtype=torch.int64)
BAD_FEEDS = {
    "a-list": ([X, LABEL], "must map names to tensors, but is a list"),
    "missing": ({"x": X}, r"lacks 'label' \(i64\[batch\]\)"),
    "misspelled": ({"x": X, "lable": LABEL}, "no feed 'lable'.*\n.*did you mean 'label'"),
    "too-few-dimensions": ({"x": X[0], "label": LABEL}, r"'x' has shape \[4\]"),
    "a-scalar": ({"x": 1.0, "label": 0}, r"'x' has shape \[\]"),
    "fixed-size": ({"x": X[:, :3], "label": LABEL}, r"\[6, 3\], but .* f32\[batch,4\]"),
    "would-broadcast": ({"x": X, "label": LABEL[:1]}, r"'label' has shape \[1\].*batch = 6"),
    "empty": ({"x": X[:0], "label": LABEL[:0]}, "empty: batch is 0"),
    "floats-for-integers": ({"x": X, "label": LABEL.float()}, "'label' is torch.float32"),
    "a-mask-for-floats": ({"x": X.bool(), "label": LABEL}, "'x' is boolean"),
    "a-mask-for-integers": ({"x": X, "label": LABEL.bool()}, "'label' is boolean"),
    "complex": ({"x": X.cfloat(), "label": LABEL}, "'x' is torch.complex64"),
    "text": ({"x": "one", "label": LABEL}, "'x' is a str"),
    "none": ({"x": None, "label": LABEL}, "'x' is a NoneType"),
    "ragged": ({"x": [[1.0], [1.0, 2.0]], "label": LABEL}, "'x' is a list"),
    "sparse": ({"x": X.to_sparse(), "label": LABEL}, "sparse"),
    "meta": ({"x": X.to("meta"), "label": LABEL}, "meta"),
    "label-out-of-range": ({"x": X, "label": LABEL + 3}, "failed: .*out of bounds"),
}


@pytest.fixture(scope="module")
def forward():
    return sg.export(Mlp(), mlp_batch())


@pytest.fixture(scope="module")
def training(forward):
    return forward.apply(P.Backward(), P.GradientMerge(2), P.Lamb(0.1), P.FuseOptimizer())


@pytest.mark.parametrize("case", BAD_FEEDS)
def test_a_bad_feed_is_named_and_leaves_the_state_as_it_was(training, case):
    feed, message = BAD_FEEDS[case]
    exe, batch = sg.Executor(training, device="cpu"), mlp_batch()
    exe.run(batch)
    before = state_of(exe)
    with pytest.raises(sg.StepgraphError, match=message):
        exe.run(feed)
    assert_same_bits(state_of(exe), before)
    exe.run(batch)
    assert exe.scope["@step"] == 1  # the refused run did not count towards the merge


def read_only(x):
    array = x.numpy().copy()
    array.flags.writeable = False
    return array


def made_in_inference_mode(x):
    with torch.inference_mode():
        return x.clone()


FORMS = {
    "array": lambda x: x.numpy(),
    "read-only": read_only,
    "negative-strides": lambda x: x.flip(0).numpy()[::-1],
    "big-endian": lambda x: x.numpy().astype(">f4"),
    "lists": lambda x: x.tolist(),
    "float64": lambda x: x.double(),
    "column-major": lambda x: x.t().contiguous().t(),
    "misaligned": lambda x: torch.cat([torch.zeros(1), x.flatten()])[1:].view_as(x),
    "needs-grad": lambda x: x.clone().requires_grad_(),
    "inference": made_in_inference_mode,
}


@pytest.mark.filterwarnings("error::UserWarning:stepgraph")
@pytest.mark.parametrize("rows", [1, 6])
@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_the_same_numbers_gives_the_same_loss(training, form, rows, device):
    exe, batch = sg.Executor(training, device=device, backend="reference"), mlp_batch(rows)
    expected = exe.run(batch)["loss"]
    other = {"x": FORMS[form](batch["x"]), "label": batch["label"].numpy().astype(numpy.int32)}
    assert exe.run(other)["loss"] == expected


@pytest.mark.gpu
def test_feeds_may_lie_on_the_other_device(forward):
    batch = mlp_batch()
    on_cpu = sg.Executor(forward, device="cpu").run({n: x.cuda() for n, x in batch.items()})
    on_gpu = sg.Executor(forward, device="cuda", backend="reference").run(batch)
    torch.testing.assert_close(on_gpu["loss"].cpu(), on_cpu["loss"])


@pytest.mark.gpu
def test_a_cropped_channels_last_feed_has_arrived_before_the_run():
    """torch copies it in row-major order, and then permutes it without waiting."""
    images = torch.rand(64, 512, 512, 3).permute(0, 3, 1, 2)[:, :, 8:-8, 8:-8]
    exe = sg.Executor(sg.export(nn.Identity(), {"input": images[:2]}), backend="reference")
    for _ in range(3):
        images += 1
        assert torch.equal(exe.run({"input": images})["output"].cpu(), images)


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("width", [8, 2**19])
def test_a_buffer_can_be_refilled_while_the_gpu_is_behind(width, pinned):
    buffer = torch.zeros(2, width, pin_memory=pinned)
    forward = sg.export(nn.Identity(), {"x": buffer}, fn=lambda model, x: x.amax(1))
    exe = sg.Executor(forward, backend="reference")
    exe.run({"x": buffer})
    torch.cuda._sleep(10**9)
    found = [exe.run({"x": buffer.fill_(number)})["output"] for number in range(4)]
    assert [x.tolist() for x in found] == [[number] * 2 for number in range(4)]


def test_integers_are_narrowed_only_if_they_fit():
    example = {"pixels": torch.zeros(2, dtype=torch.uint8)}
    program = sg.export(nn.Identity(), example, fn=lambda model, pixels: pixels.float())
    exe = sg.Executor(program, device="cpu")
    assert exe.run({"pixels": [0, 255]})["output"].tolist() == [0, 255]
    for beyond in (torch.tensor([0, 256]), torch.tensor([0, -1], dtype=torch.int8)):
        with pytest.raises(sg.StepgraphError, match=r"values beyond torch\.uint8"):
            exe.run({"pixels": beyond})


def test_an_op_that_refuses_its_data_is_named():
    example = {"x": torch.ones(2, 3), "index": torch.zeros(2, 1, dtype=torch.int64)}
    program = sg.export(nn.Identity(), example, fn=lambda model, x, index: x.gather(1, index))
    with pytest.raises(sg.StepgraphError, match=r"gather.* failed: .*out of bounds"):
        sg.Executor(program, device="cpu").run(example | {"index": example["index"] + 3})


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("backend", ["reference", "compiled"])
def test_an_example_of_a_dtype_that_the_model_refuses_is_named_as_the_cause(fused, backend, device):
    example = {"x": numpy.ones((6, 4)), "label": LABEL}
    forward = sg.export(Mlp(), example, check=False)
    passes = P.training(P.Sgd(0.1), precision="fp32") if fused else []
    exe = sg.Executor(forward.apply(*passes), device=device, backend=backend)
    with pytest.raises(sg.StepgraphError, match="converted to the example's dtypes"):
        exe.run(example)
