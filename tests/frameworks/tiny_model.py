"""tiny_model.py FOLDER CONFIG_AS_JSON: writes a model with random weights and a real tokenizer."""

import json
import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

folder, settings = sys.argv[1], json.loads(sys.argv[2])
tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
defaults = {
    "vocab_size": len(tokenizer),
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    # With the usual 0.02, the loss of so narrow a model hardly depends on what its layers compute.
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "bos_token_id": tokenizer.bos_token_id,
    "eos_token_id": tokenizer.eos_token_id,
    "pad_token_id": tokenizer.pad_token_id,
}
torch.manual_seed(0)
model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**defaults | settings))
model.save_pretrained(folder)
tokenizer.save_pretrained(folder)
