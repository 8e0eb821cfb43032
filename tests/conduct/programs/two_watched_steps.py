"""A critic and a generator have a watched step each, and the critic's fails. Both are one run, so
the generator's healthy traces do not make the folder clean."""

import torch

import nanhunt

torch.manual_seed(0)
critic, generator = torch.nn.Linear(4, 1), torch.nn.Linear(4, 4)
critic_optimizer = torch.optim.SGD(critic.parameters(), lr=0.01)
generator_optimizer = torch.optim.SGD(generator.parameters(), lr=0.01)


@nanhunt.watch(keep_every=10)
def critic_step(x):
    loss = critic(torch.log(x)).square().mean()
    critic_optimizer.zero_grad()
    loss.backward()
    critic_optimizer.step()


@nanhunt.watch(keep_every=10)
def generator_step(noise):
    loss = critic(generator(noise)).square().mean()
    generator_optimizer.zero_grad()
    loss.backward()
    generator_optimizer.step()


for step in range(30):
    offset = -1 if step == 25 else 1
    critic_step(torch.rand(8, 4) + offset)
    generator_step(torch.rand(8, 4))
