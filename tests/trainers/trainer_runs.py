"""Trainings under the real Lightning and transformers Trainers. Also a script for `record`."""

import sys

import torch

from watch_helpers import loss_of, make_batches, make_model


def run_lightning(
    folder, callbacks, bad=(), manual=False, held_out=1.0, batches=None, logger=False
):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = make_model(dropout=0.3)
            self.automatic_optimization = not manual

        def training_step(self, batch, batch_idx):
            loss = loss_of(self.net, *batch)
            self.log("loss", loss, on_epoch=True, on_step=False)
            if manual:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("eval_loss", held_out * loss_of(self.net, *batch))

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    habits = {} if manual else {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    trainer = lightning.Trainer(
        accelerator="cpu",
        default_root_dir=folder,
        callbacks=callbacks,
        max_epochs=1,
        val_check_interval=6,
        logger=logger,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **habits,
    )
    module = Module()
    parts = (batches or make_batches(12, bad), make_batches(2))
    trainer.fit(module, *(torch.utils.data.DataLoader(part, None) for part in parts))
    return module.state_dict(), trainer.global_step, trainer.callback_metrics["loss"]


def run_transformers(folder, callbacks, bad=(), held_out=None, batches=None, logs_batches=False):
    import transformers

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = make_model(dropout=0.3)

        def forward(self, x, weight):
            return {"loss": loss_of(self.net, x, weight)}

    arguments = transformers.TrainingArguments(
        output_dir=str(folder),
        per_device_train_batch_size=6,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        learning_rate=1e-2,
        save_strategy="no",
        eval_strategy="no" if held_out is None else "epoch",
        label_names=["weight"],
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    rows = [
        {"x": x, "weight": weight}
        for batch in batches or make_batches(12, bad)
        for x, weight in zip(*batch, strict=True)
    ]

    class InOrder(transformers.Trainer):
        def compute_loss(self, model, *args, **kwargs):
            if logs_batches and model.training:
                self.log({"batches": 1})
            return super().compute_loss(model, *args, **kwargs)

        def _get_train_sampler(self, *args):
            return torch.utils.data.SequentialSampler(rows)

    others = held_out and [{**row, "x": held_out * row["x"]} for row in rows[:4]]
    trainer = InOrder(
        Model(), arguments, train_dataset=rows, eval_dataset=others, callbacks=callbacks
    )
    loss = trainer.train().training_loss
    return trainer.model.state_dict(), trainer.state.global_step, loss


RUNS = {"lightning": run_lightning, "transformers": run_transformers}

if __name__ == "__main__":
    RUNS[sys.argv[1]](".", [], bad=[8])
