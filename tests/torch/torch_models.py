"""Small versions of real models. Each builder gives the model and a function for its loss."""

import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def language_model(model):
    tokens = torch.randint(3, 100, (2, 16))
    mask = torch.ones_like(tokens)
    mask[1, 12:] = 0
    return model, lambda: model(input_ids=tokens, attention_mask=mask, labels=tokens).loss


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=100,
        n_embd=32,
        n_layer=2,
        n_head=4,
        n_positions=32,
        bos_token_id=0,
        eos_token_id=0,
    )
    return language_model(transformers.GPT2LMHeadModel(config))


def llama():
    config = transformers.LlamaConfig(vocab_size=100, num_key_value_heads=2, **SIZES)
    return language_model(transformers.LlamaForCausalLM(config))


def bert():
    config = transformers.BertConfig(vocab_size=100, **SIZES)
    return language_model(transformers.BertForMaskedLM(config))


def t5():
    config = transformers.T5Config(
        vocab_size=100,
        d_model=32,
        d_kv=8,
        d_ff=64,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=0,
    )
    return language_model(transformers.T5ForConditionalGeneration(config))


def vit():
    config = transformers.ViTConfig(image_size=16, patch_size=4, num_labels=5, **SIZES)
    model = transformers.ViTForImageClassification(config)
    images, labels = torch.randn(2, 3, 16, 16), torch.tensor([1, 2])
    return model, lambda: model(pixel_values=images, labels=labels).loss


def resnet18():
    model = torchvision.models.resnet18(num_classes=10)
    images, labels = torch.randn(4, 3, 64, 64), torch.tensor([1, 2, 3, 4])
    return model, lambda: F.cross_entropy(model(images), labels)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(self.block(channels) for channels in (3, 8, 8))
        self.up = self.block(16)
        self.head = nn.ConvTranspose2d(16, 3, 3, padding=1)

    @staticmethod
    def block(channels):
        return nn.Sequential(nn.Conv2d(channels, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU())

    def forward(self, x):
        fine = self.down[0](x)
        middle = self.down[1](F.avg_pool2d(fine, 2))
        coarse = self.down[2](F.max_pool2d(middle, 2))
        middle = self.up(torch.cat([middle, F.interpolate(coarse, scale_factor=2)], 1))
        enlarged = F.interpolate(middle, scale_factor=2, mode="bilinear")
        return self.head(torch.cat([fine, enlarged], 1))


def unet():
    model, images = UNet(), torch.randn(2, 3, 16, 16)
    return model, lambda: F.mse_loss(model(images), images)


MODELS = {build.__name__: build for build in (gpt2, llama, bert, t5, vit, resnet18, unet)}


@torch.no_grad()
def move_relu_inputs_off_zero(resnet, compute_loss, margin=1e-4):
    """Shifts the biases of batch norms until no input of a ReLU is within rounding of zero.

    One input that rounds to the other side changes the gradients by 1e-3. Whether any does
    depends on the processor.
    """
    norms = []

    def before(module, args):
        if isinstance(module, nn.BatchNorm2d):
            norms.append(module)
        while isinstance(module, nn.ReLU) and (near := args[0].abs() < margin).any():
            shift = 3 * margin * near.any(dim=(0, 2, 3))
            norms[-1].bias.add_(shift)
            args[0].add_(shift[:, None, None])

    hooks = [module.register_forward_pre_hook(before) for module in resnet.modules()]
    compute_loss()
    for hook in hooks:
        hook.remove()


def make(name, warm_up=False):
    """The model, and a function that trains it for one step and returns the loss.

    With `warm_up` one step has run, and the next one can be compared with its replay.
    """
    torch.manual_seed(0)
    model, compute_loss = MODELS[name]()
    optimizer = torch.optim.AdamW(model.parameters())
    model.train()

    def step():
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        optimizer.step()
        return loss

    if warm_up:
        step()
        if name == "resnet18":
            move_relu_inputs_off_zero(model, compute_loss)
    return model, step
