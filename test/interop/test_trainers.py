"""accelerate and Lightning train on our backend, set up as docs/pytorch.md says."""

import importlib.util
import os
import signal

import pytest
import torch
import torch.distributed as c10d
import warm_ranks
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from support import processes

pytestmark = pytest.mark.deadline(300)

SAMPLES, BATCH, LEARNING_RATE = 12, 2, 0.1


def needs(package):
    is_missing = importlib.util.find_spec(package) is None
    return pytest.mark.skipif(is_missing, reason=f"needs `pip install {package}`")


def model_and_data():
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(SAMPLES, 3).double(), torch.randn(SAMPLES, 1).double())
    return torch.nn.Linear(3, 1, bias=False).double(), data


def expected_weight(steps):
    """Gradient descent on the squared error of both ranks' batches, with no autograd."""
    model, data = model_and_data()
    weight = model.weight.detach()
    for x, y in list(DataLoader(data, 2 * BATCH))[:steps]:
        weight = weight - LEARNING_RATE * 2 * (x @ weight.T - y).T @ x / len(x)
    return weight


def train_with_accelerate(rank):
    from accelerate import Accelerator

    c10d.init_process_group("dist_c10d")
    accelerator = Accelerator(cpu=True)
    model, data = model_and_data()
    optimiser = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    model, optimiser, loader = accelerator.prepare(model, optimiser, DataLoader(data, BATCH))
    targets = []
    for x, y in loader:
        optimiser.zero_grad()
        accelerator.backward((model(x) - y).square().mean())
        optimiser.step()
        targets.append(accelerator.gather_for_metrics(y))
    accelerator.wait_for_everyone()

    assert model.process_group.name() == "dist_c10d"
    assert_close(model.module.weight, expected_weight(3))
    assert_close(torch.cat(targets), data.tensors[1])
    assert accelerator.reduce(torch.tensor(10**rank)).item() == 11
    accelerator.end_training()


@needs("accelerate")
def test_accelerate():
    with processes.Job(2) as job:
        job.start_all(train_with_accelerate, env={"OMP_NUM_THREADS": 1})
        job.results(within=280)


def lightning_job(rank, terminated_after=None):
    import lightning
    from lightning.pytorch.callbacks import OnExceptionCheckpoint
    from lightning.pytorch.strategies import DDPStrategy

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear, self.data = model_and_data()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), LEARNING_RATE)

        def train_dataloader(self):
            shard = torch.utils.data.DistributedSampler(self.data, shuffle=False)
            return DataLoader(self.data, BATCH, sampler=shard)

        val_dataloader = train_dataloader

        def training_step(self, batch):
            assert c10d.get_backend() == "dist_c10d"
            count = torch.tensor(1 + rank)
            self.log("count", count, on_epoch=True, sync_dist=True, batch_size=2 + 3 * rank)
            return (self.linear(batch[0]) - batch[1]).square().mean()

        def validation_step(self, _batch):
            self.log("validated", torch.tensor(10**rank), sync_dist=True, batch_size=BATCH)

        def on_train_batch_end(self, *_):
            if self.global_step == terminated_after:
                os.kill(os.getpid(), signal.SIGTERM)

    folder = processes.board().folder
    trainer = lightning.Trainer(
        strategy=DDPStrategy(process_group_backend="dist_c10d"),
        accelerator="cpu",
        devices=2,
        precision="64-true",
        max_epochs=1,
        callbacks=[OnExceptionCheckpoint(folder, "saved")] if terminated_after else [],
        logger=False,
        enable_progress_bar=False,
        default_root_dir=folder,
    )
    return trainer, Regression()


def train_with_lightning(rank):
    trainer, module = lightning_job(rank)
    trainer.fit(module)
    assert_close(module.linear.weight, expected_weight(3))
    metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
    # Lightning averages the counts weighted by 6 and 15 samples, and then those as integers.
    assert metrics["count_epoch"] == pytest.approx((1 * 6 + 2 * 15) / 2 / ((6 + 15) // 2))
    assert (metrics["count_step"], metrics["validated"]) == (1.5, 5.5)


def terminate_lightning(rank):
    from lightning.pytorch.utilities.exceptions import SIGTERMException

    trainer, module = lightning_job(rank, terminated_after=2)
    with pytest.raises(SIGTERMException):
        trainer.fit(module)
    saved = torch.load(processes.board().folder / "saved.ckpt")
    assert_close(saved["state_dict"]["linear.weight"], expected_weight(2))


ranks = warm_ranks.fixture(2, int)


@needs("lightning")
@pytest.mark.parametrize("check", [terminate_lightning, train_with_lightning])
def test_lightning(ranks, check):
    ranks.check(check)
