"""Fine-tunes a pretrained language model with spikes on, and lists those that were reported.

The text is Python's own language reference, in paragraphs of very different lengths and kinds.
"""

import argparse
import json
import pydoc_data.topics
import sys
from pathlib import Path

import transformers

import nanhunt.transformers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="an empty folder for the run log")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    pages = pydoc_data.topics.topics.values()
    texts = sorted({" ".join(part.split()) for page in pages for part in page.split("\n\n")})
    rows = [tokenizer(text, truncation=True, max_length=32) for text in texts if len(text) > 15]
    arguments = transformers.TrainingArguments(
        output_dir=options.folder,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        learning_rate=5e-5,
        warmup_steps=30,
        logging_steps=50,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(options.model),
        arguments,
        train_dataset=rows,
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        callbacks=[nanhunt.transformers.Watch(path=options.folder, spikes=True)],
    ).train()
    (log,) = options.folder.glob("run-*.jsonl")
    spikes = [x for x in map(json.loads, log.read_text().splitlines()) if x["event"] == "spike"]
    print(
        f"{len(spikes)} spikes in {options.steps} steps", *(x["message"] for x in spikes), sep="\n"
    )
    return int(bool(spikes))


if __name__ == "__main__":
    sys.exit(main())
