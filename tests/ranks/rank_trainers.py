"""One rank of a training under Lightning's or transformers' Trainer, with its own DDP."""

import json
import os

import torch

plan = json.loads(os.environ["PLAN"])
ROWS, SIZE, RANK = 6, int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 1)

    def forward(self, x, weight):
        return {"loss": torch.sqrt(weight * self.linear(x)[:, 0] ** 2).mean()}  # backward


def make_batch(rank, step):
    x = torch.randn(ROWS, 4, generator=torch.Generator().manual_seed(100 * step + rank))
    weight = torch.ones(ROWS)
    if [rank, step] == plan["place"][:2]:
        weight[plan["place"][2]] = 0
    return x, weight


def run_lightning():
    import lightning

    from nanhunt.lightning import Watch

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch, batch_idx):
            loss = self.model(*batch)["loss"]
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=SIZE,
        callbacks=[Watch()],
        max_epochs=1,
        accumulate_grad_batches=2,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    batches = [make_batch(RANK, step) for step in range(12)]
    trainer.fit(Module(), torch.utils.data.DataLoader(batches, None))


def run_transformers():
    import transformers

    from nanhunt.transformers import Watch

    arguments = transformers.TrainingArguments(
        output_dir="out",
        per_device_train_batch_size=ROWS,
        num_train_epochs=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
        ddp_backend="gloo",
    )
    # The Trainer deals the batches out to the ranks in turn.
    batches = [make_batch(rank, step) for step in range(12) for rank in range(SIZE)]
    rows = [{"x": x, "weight": w} for batch in batches for x, w in zip(*batch, strict=True)]

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *args):
            return torch.utils.data.SequentialSampler(rows)

    InOrder(Model(), arguments, train_dataset=rows, callbacks=[Watch()]).train()


{"lightning": run_lightning, "transformers": run_transformers}[plan["trainer"]]()
