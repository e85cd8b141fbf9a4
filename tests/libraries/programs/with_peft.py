import copy

import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model

from tests.libraries.tiny import new_gpt

ids = torch.arange(4, 12).view(2, 4)


def lora(**options):
    return LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False, **options)


@torch.no_grad()
def logits(model, ids):
    return model(ids).logits


# %% adapters are added, switched and disabled between calls
model = get_peft_model(new_gpt(), lora()).eval()


def run():
    return logits(model, ids)


result = [ex_all.submit(run).result()]
model.add_adapter("other", lora(lora_alpha=32))
model.set_adapter("other")
result.append(ex_all.submit(run).result())
with model.disable_adapter():
    result.append(ex_all.submit(run).result())
model.set_adapter("default")
result.append(ex_all.submit(run).result())

# %% each item chooses its adapter
model = get_peft_model(new_gpt(), lora(task_type="CAUSAL_LM"))
model.add_adapter("other", lora(task_type="CAUSAL_LM", lora_alpha=32))


class Server:
    def __init__(self, model):
        self.model = model.eval()
        self.device = "cpu"

    def __call__(self, adapter):
        self.model.set_adapter(adapter)
        return self.model.generate(input_ids=ids.to(self.device), max_new_tokens=3, do_sample=False)


result = list(ex_all.map(Server(model), ["other", "default", "default", "other"]))

# %% an adapter is merged in a task, and unmerged in another
model = get_peft_model(new_gpt(), lora()).eval()
merged = ex.submit(copy.deepcopy(model).merge_and_unload).result()
result = [type(merged).__name__, logits(merged, ids)]
model.merge_adapter()
result.append(ex.submit(logits, model, ids).result())


def without_adapter(model, ids):
    model.unmerge_adapter()
    with model.disable_adapter():
        return logits(model, ids)


result.append(ex.submit(without_adapter, model, ids).result())

# %% an adapter is trained with the caller's optimizer, saved, and loaded
base = new_gpt()
model = get_peft_model(copy.deepcopy(base), lora(task_type="CAUSAL_LM", modules_to_save=["ln_f"]))
model.enable_input_require_grads()
optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], lr=0.01, eps=1e-3)


def train(model, optimizer, ids):
    for _ in range(2):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    model.save_pretrained(tmp)
    return model, optimizer


for _ in range(2):
    model, optimizer = ex.submit(train, model, optimizer, ids).result()
loaded = PeftModel.from_pretrained(base, tmp)
result = logits(model, ids), logits(loaded, ids), model.get_nb_trainable_parameters()


# %% prompt tuning in a closure
def scorer():
    model = get_peft_model(new_gpt(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)).eval()
    return lambda row: model(row, labels=row).loss.item()


result = list(ex_all.map(scorer(), ids.split(1)))
