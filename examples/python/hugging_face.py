"""Records a Hugging Face model, to compare a converted GGUF with its original weights.

llama-parity compare 'cmd:python hugging_face.py HuggingFaceTB/SmolLM2-135M-Instruct bfloat16' -m model.gguf
"""

import os
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, DynamicCache

import llama_parity as parity

model_name, dtype = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype)
parity.hook(model)

kv_cache = DynamicCache(config=model.config)
with torch.no_grad():
    for line in Path(os.environ["PARITY_PROBE"]).read_text().splitlines():
        input_ids = torch.tensor([[int(token_id) for token_id in line.split("|")[0].split()]])
        # attention_mask and position_ids are None. The cache is passed by position because its keyword depends on the
        # transformers version.
        model(input_ids, None, None, kv_cache)
