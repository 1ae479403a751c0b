#!/usr/bin/env python3
"""Writes the tiny model in tests/examples/data/gpt2, and what `transformers` makes of it."""

from pathlib import Path

import recipe
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import GPT2Config, GPT2LMHeadModel

FOLDER = Path(__file__).parents[2] / "tests/examples/data/gpt2"
# It has contractions, numbers, runs of spaces, several scripts and a special token.
TEXT = (
    "The tide's out, and we'll walk the 1,250 yards  to the boats.\n\n"
    "  They're tied at the pier\t(the old pier), aaaaaaa!<|endoftext|>"
    "Le caf\u00e9 est ferm\u00e9\u00a0: \u6e2f \U0001f6a2 the end.  \n"
)
ROWS, STEPS, RATE = 6, 5, 0.01


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / "text.txt").write_text(TEXT, encoding="utf-8")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=290,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.save(str(FOLDER / "tokenizer.json"), pretty=False)
    tokenizer.model.save(str(FOLDER))

    torch.manual_seed(1)
    sizes = {"vocab_size": 290, "n_positions": 32, "n_embd": 8, "n_layer": 3, "n_head": 2}
    config = GPT2Config(**sizes, initializer_range=0.5, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(FOLDER)
    (FOLDER / "generation_config.json").unlink()

    # The example holds the last row out. Each batch is all the others, so their order is moot.
    model = recipe.load_model(FOLDER)
    tokens = torch.tensor(tokenizer.encode(TEXT).ids)
    length = (len(tokens) - 1) // ROWS
    rows = tokens.unfold(0, length + 1, length)[:ROWS]
    text = tokenizer.encode("The tide").ids
    for _ in range(8):
        text.append(int(model(torch.tensor([text])).logits[0, -1].argmax()))
    expected = {"tokens": tokens, "generated": torch.tensor(text)}
    expected["losses"] = torch.tensor(recipe.train(model, [rows[:-1]] * STEPS, RATE, STEPS))
    expected["held_out_loss"] = recipe.loss_of(model, rows[-1:]).detach()
    expected["embedding"] = model.transformer.wte.weight.detach()
    save_file(expected, FOLDER / "expected.safetensors")


if __name__ == "__main__":
    main()
