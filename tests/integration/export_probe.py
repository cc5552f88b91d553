"""Loads an export with whichever transformers is first on the path, and prints what it gives."""

import json
import sys

import torch
import transformers

folder, text, ids, stop = sys.argv[1], *json.loads(sys.argv[2])
model = transformers.AutoModelForCausalLM.from_pretrained(folder)
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
logprobs = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
inputs = tokenizer(text, return_tensors="pt")
forced = model.generate(**inputs, max_new_tokens=5, sequence_bias=[[[stop], 100.0]])
found = {
    "version": transformers.__version__,
    "logprobs": logprobs.tolist(),
    "ids": inputs["input_ids"][0].tolist(),
    "generated": forced[0, inputs["input_ids"].shape[1] :].tolist(),
}
print(json.dumps(found))
