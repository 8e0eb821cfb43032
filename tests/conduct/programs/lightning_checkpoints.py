"""Lightning keeps one checkpoint, replaced every 100 steps, and the gradient is NaN just before
the fourth. The last good one must survive."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import nanhunt.lightning


class Rates(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.hidden = torch.nn.Linear(256, 512)
        self.head = torch.nn.Linear(512, 1)

    def training_step(self, x, index):
        drive = x[:, :1] + self.head(self.hidden(x).tanh()).tanh()
        return torch.where(drive > 0, torch.sqrt(drive), 0.0).mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


torch.manual_seed(0)
rows = torch.rand(8 * 450, 256) + 2
rows[8 * 399 + 4] = -3
callbacks = [ModelCheckpoint("checkpoints", every_n_train_steps=100)]
callbacks.append(nanhunt.lightning.Watch())
trainer = lightning.Trainer(
    max_epochs=1, callbacks=callbacks, logger=False, enable_progress_bar=False
)
trainer.fit(Rates(), torch.utils.data.DataLoader(rows, batch_size=8))
