"""Times the steps of a script alone, under `nanhunt record`, a bare logger and `detect_anomaly`.

Each way is a process of its own, and they take turns step by step. Times are CPU time, on one
thread. GPT-2 needs 12 GB of memory, and LoRA the `peft` of `bench/stacks/libraries.txt`.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time

# With the number of steps that are timed.
MODELS = {"tiny-qwen2": 200, "smollm2-lora": 8, "smollm2-lora-short": 12, "resnet18": 3, "gpt2": 3}
WAYS = ("record", "logger", "detect_anomaly")
# `record` also records the update of the first two steps.
WARM_UP = 2


def language_model(name):
    """Random weights take as long as trained ones."""
    import torch
    import transformers

    if name == "tiny-qwen2":
        sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.Qwen2Config(num_hidden_layers=2, **sizes, **heads)
        model, shape = transformers.Qwen2ForCausalLM(config), (4, 16)
    else:
        import peft

        sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
        heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
        config = transformers.LlamaConfig(num_hidden_layers=30, **sizes, **heads)
        lora = peft.LoraConfig(r=8, lora_dropout=0.05, target_modules=["q_proj", "v_proj"])
        model, shape = (
            peft.get_peft_model(transformers.LlamaForCausalLM(config), lora),
            (2, 32) if name.endswith("short") else (4, 64),
        )
    tokens = torch.randint(config.vocab_size, shape)
    return model.train(), lambda: model(input_ids=tokens, labels=tokens).loss


def bare_logger(log):
    """The least that any recorder does: it notes each operator, its operands and its frames."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Logger(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls):
            # The recorder does without this wrapper too.
            return False

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            frames, frame = [], sys._getframe(1)
            while frame is not None:
                frames.append((frame.f_code, frame.f_lasti))
                frame = frame.f_back
            log.append((operator, list(map(id, args)), frames))
            return operator(*args, **(kwargs or {}))

    return Logger()


def train(name, way):
    """Makes a step for each line of its input, and prints how long that took."""
    import torch

    torch.set_num_threads(1)
    torch.autograd.set_detect_anomaly(way == "detect_anomaly")
    if name in ("resnet18", "gpt2"):
        import replay_models

        model, _, _, compute_loss = replay_models.MODELS[name]()
    else:
        model, compute_loss = language_model(name)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, log = torch.optim.AdamW(trained, lr=1e-5), []
    with bare_logger(log) if way == "logger" else contextlib.nullcontext():
        for _ in sys.stdin:
            began = time.process_time()
            log.clear()
            optimizer.zero_grad()
            compute_loss().backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            print(time.process_time() - began, len(log), flush=True)


def measure(name, ways, steps, folder):
    script = [sys.executable, __file__, "--train", name, "--ways"]
    launchers = {"record": ["nanhunt", "record", "-o", folder, "--"]}
    commands = {way: [*launchers.get(way, ()), *script, way] for way in ("alone", *ways)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    processes = {way: subprocess.Popen(command, **pipes) for way, command in commands.items()}
    times, ops = {way: [] for way in commands}, 0
    for _ in range(WARM_UP + steps):
        for way, process in processes.items():
            process.stdin.write("\n")
            seconds, logged = process.stdout.readline().split()
            times[way].append(float(seconds))
            ops = int(logged) if way == "logger" else ops
    for process in processes.values():
        process.communicate()
    # The mean, since a cost that comes only now and then, as a garbage collection does, is one too.
    means = {way: statistics.mean(spent[WARM_UP:]) for way, spent in times.items()}
    alone = means.pop("alone")
    print(f"{name}: step {alone * 1e3:.0f} ms" + (f", {ops} ops" if ops else ""))
    for way, mean in means.items():
        first = sum(times[way][:WARM_UP]) / sum(times["alone"][:WARM_UP])
        each = f", {(mean - alone) / ops * 1e6:.0f} us more for each op" if ops else ""
        print(f"  {way}: {mean / alone:.2f}x{each}; {first:.2f}x in the first {WARM_UP} steps")
    if "record" in means and "logger" in means:
        ratio = (means["record"] - alone) / (means["logger"] - alone)
        print(f"  record adds {ratio:.2f} times what the logger adds", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ways", nargs="*", choices=("alone", *WAYS), default=WAYS)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--train", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train(options.train, *options.ways)
        return
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            measure(name, options.ways, options.steps or MODELS[name], folder)


if __name__ == "__main__":
    main()
