"""StepgraphStrategy beside Lightning's stock strategy."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics

import stepgraph as sg
from stepgraph.integrations.lightning import StepgraphStrategy
from tests.support.loops import Net, assert_close, batch

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.accuracy = Net(), torchmetrics.Accuracy("multiclass", num_classes=3)
        self.losses = []

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self.net.logits(x)
        ramp = min(1.0, self.global_step / 3)
        loss = F.cross_entropy(logits, y) + ramp * logits.square().mean()
        self.accuracy(logits, y)
        self.losses.append(loss.detach())
        self.log("loss", loss, on_epoch=True, batch_size=len(x))
        self.log_dict({"accuracy": self.accuracy, "ramp": ramp}, on_epoch=True)
        self.log("rate", self.optimizers().param_groups[0]["lr"])  # beside betas that change too
        self.log("largest", logits.max().item())
        return {"loss": loss, "logits": logits, "index": batch_idx, "row": logits[0].tolist()}

    def on_train_epoch_end(self):
        self.log("first", self.losses[0] / len(self.losses))
        self.losses.clear()

    def validation_step(self, batch):
        self.log("validation", self.net(*batch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=20)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Record(L.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.seen.append([outputs, dict(trainer.callback_metrics)])

    def on_train_end(self, trainer, module):
        self.seen.append(
            [dict(trainer.callback_metrics), trainer.optimizers[0].state_dict()["state"]]
        )


def fit(strategy, module=Classifier, resume=None, callbacks=(), **settings):
    torch.manual_seed(0)
    module, record = module(), Record()
    data = torch.utils.data.TensorDataset(*batch(19).values())
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    settings = {"accelerator": "cpu", "devices": 1, "max_epochs": 2, **quiet, **settings}
    trainer = L.Trainer(
        strategy=strategy, callbacks=[record, *callbacks], enable_progress_bar=False, **settings
    )
    loaders = (torch.utils.data.DataLoader(data, 4, shuffle=s) for s in (True, False))
    trainer.fit(module, *loaders, ckpt_path=resume)
    return trainer, [record.seen, module.state_dict()]


def test_logs_outputs_weights_and_checkpoints_are_the_stock_strategys(tmp_path):
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3}
    (ours, found), (stock, expected) = fit(StepgraphStrategy(), **settings), fit("auto", **settings)
    assert_close(found, expected)
    assert isinstance(ours.strategy.step, sg.TrainStep)
    assert len(ours.strategy.step._built) == 3  # with the ramp at first, fed, and at 1
    ours.save_checkpoint(tmp_path / "ours.ckpt")
    stock.save_checkpoint(tmp_path / "stock.ckpt")
    settings["max_epochs"] = 3
    assert_close(
        fit(StepgraphStrategy(), resume=tmp_path / "stock.ckpt", **settings)[1],
        fit("auto", resume=tmp_path / "ours.ckpt", **settings)[1],
    )


@pytest.mark.slow
def test_clipping_by_value_and_a_changing_accumulation():
    def run(strategy):
        schedule = L.pytorch.callbacks.GradientAccumulationScheduler({0: 1, 1: 3})
        clip = {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"}
        return fit(strategy, callbacks=[schedule], **clip)[1]

    assert_close(run(StepgraphStrategy(check=False)), run("auto"))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_mixed_precision(precision):
    settings = {"accelerator": "cuda", "precision": precision, "max_epochs": 1}
    ours, stock = fit(StepgraphStrategy(backend="lowered"), **settings), fit("auto", **settings)
    assert_close(ours[1][1], stock[1][1], 5e-3)
    assert ours[0].precision_plugin.state_dict() == stock[0].precision_plugin.state_dict()


class Manual(Classifier):
    automatic_optimization = False


class ReadsGradients(Classifier):
    def on_before_optimizer_step(self, optimizer):
        pass


@pytest.mark.parametrize(
    ("module", "named"),
    [(Manual, "automatic_optimization"), (ReadsGradients, "on_before_optimizer_step")],
)
def test_what_cannot_work_is_refused(module, named):
    with pytest.raises(sg.StepgraphError, match=named):
        fit(StepgraphStrategy(), module)
