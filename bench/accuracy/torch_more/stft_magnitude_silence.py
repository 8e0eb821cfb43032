"""Denoises audio with a loss on the magnitude of its spectrum."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Conv1d(1, 1, 9, padding=4, bias=False)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
window = torch.hann_window(32)


def train_step(noisy, wanted):
    cleaned = model(noisy).squeeze(1)
    spectrum = torch.stft(cleaned, 32, 16, window=window, return_complex=True)
    magnitude = (spectrum.real**2 + spectrum.imag**2) ** 0.5
    loss = F.l1_loss(magnitude, wanted)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    noisy = torch.randn(4, 1, 128)
    if step == 3:
        noisy[0, :, 64:] = 0  # A short clip, padded.
    return noisy, torch.rand(4, 17, 9)


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
