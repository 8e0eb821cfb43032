"""Trains a causal decoder with MultiHeadAttention to recall the token from two places back."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

SEED = 0
VOCAB, LENGTH, WIDTH, HEADS, BATCH, STEPS = 12, 10, 32, 2, 32, 300
PEAK_RATE = 0.25
keras.utils.set_random_seed(SEED)
rng = np.random.default_rng(SEED)


class Block(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.norm = layers.LayerNormalization()
        self.attention = layers.MultiHeadAttention(HEADS, WIDTH // HEADS)

    def call(self, x):
        h = self.norm(x)
        return x + self.attention(h, h, use_causal_mask=True)


class Decoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.embed = layers.Embedding(VOCAB, WIDTH, keras.initializers.RandomNormal(stddev=1.0))
        self.position = self.add_weight(
            (LENGTH, WIDTH), keras.initializers.RandomNormal(stddev=1.0), name="position"
        )
        self.blocks = [Block(name=f"block_{i}") for i in range(2)]
        self.norm = layers.LayerNormalization()
        self.head = layers.Dense(VOCAB)

    def call(self, tokens):
        x = self.embed(tokens) + self.position
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


model = Decoder()
model(np.zeros((1, LENGTH), "int32"))
schedule = keras.optimizers.schedules.CosineDecay(
    0.005, decay_steps=2000, warmup_target=PEAK_RATE, warmup_steps=240
)
optimizer = keras.optimizers.Adam(schedule, beta_2=0.95)
optimizer.build(model.trainable_variables)
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def make_batch():
    tokens = rng.integers(VOCAB, size=(BATCH, LENGTH), dtype="int32")
    noise = rng.integers(VOCAB, size=(BATCH, LENGTH - 2), dtype="int32")
    return tokens, np.where(rng.random(noise.shape) < 0.1, noise, tokens[:, :-2])


@tf.function
def train_step(tokens, labels):
    with tf.GradientTape() as tape:
        loss = cross_entropy(labels, model(tokens, training=True)[:, 2:])
    grads = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(grads, model.trainable_variables, strict=False))
    return loss


def main():
    for step in range(STEPS):
        loss = train_step(*make_batch())
        print(f"step {step} loss {float(loss):.5f}")


if __name__ == "__main__":
    main()
