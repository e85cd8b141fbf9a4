import copy
import functools
import itertools

import torch
import transformers
from transformers import AutoModel, BertForSequenceClassification, BertModel, pipeline

from tests.libraries.tiny import TEXTS, bert_config, new_gpt, new_tokenizer

tokenizer = new_tokenizer()

# %% a model as the function returns its output object
model = BertModel(bert_config()).eval()
with torch.no_grad():
    outputs = list(ex.map(model, [tokenizer(text, return_tensors="pt").input_ids for text in TEXTS]))
result = outputs, [output.pooler_output for output in outputs], outputs[0][0]

# %% a global model that the task moves
model = BertModel(bert_config()).eval()


@torch.inference_mode()
def embed(texts):
    batch = tokenizer(texts, padding=True, return_tensors="pt").to(device())
    return model.to(device())(**batch).last_hidden_state[:, 0].cpu().numpy()


result = list(ex.map(embed, [TEXTS[:2], TEXTS[2:], TEXTS]))

# %% hidden states of a global model, before and after the caller changes it
model = BertModel(bert_config()).eval()
batches = [tokenizer(text, return_tensors="pt") for text in TEXTS]
with torch.no_grad():
    result = list(ex_all.map(lambda batch: model(**batch, output_hidden_states=True).hidden_states, batches))
    model.encoder.layer = model.encoder.layer[:1]
    model.embeddings.word_embeddings.weight.mul_(-1)
    result += ex_all.map(lambda batch: model(**batch, output_hidden_states=True).hidden_states, batches)

# %% generate with the script's logits processor and stopping rule
BANNED, LONGEST = 5, 8


class Ban(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        scores[:, BANNED] = -torch.inf
        return scores


class Stop(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return torch.full((len(input_ids),), input_ids.shape[1] >= LONGEST, device=input_ids.device)


def complete(model, prompt, **options):
    ids = tokenizer(prompt, return_tensors="pt").input_ids.to(model.device)
    rules = {"logits_processor": [Ban()], "stopping_criteria": [Stop()]}
    return tokenizer.batch_decode(model.generate(ids, max_new_tokens=9, **rules, **options))


model = new_gpt()
model.generation_config.repetition_penalty = 1.5
result = list(ex.map(functools.partial(complete, model), TEXTS))
BANNED, LONGEST = 7, 7
result += ex.submit(complete, model, TEXTS[0], num_beams=2).result()

# %% a key-value cache comes back and is used again
model = new_gpt()


@torch.no_grad()
def step(ids, cache):
    return model(ids, past_key_values=cache, use_cache=True)


first = ex_all.submit(step, torch.tensor([[4, 5, 6]]), None).result()
second = ex_all.submit(step, torch.tensor([[7]]), first.past_key_values).result()
result = second.logits, step(torch.tensor([[8]]), second.past_key_values).logits

# %% pipelines as the function, an argument and a global
model = BertForSequenceClassification(bert_config()).eval()
classify = pipeline("text-classification", model=model, tokenizer=tokenizer, device="cpu")
write = pipeline("text-generation", model=new_gpt(), tokenizer=tokenizer, device="cpu")
result = [
    list(ex.map(classify, TEXTS)),
    ex.submit(lambda pipe: pipe(TEXTS, batch_size=2, top_k=None), classify).result(),
    list(ex_all.map(lambda text: write(text, max_new_tokens=3, do_sample=False), TEXTS)),
]

# %% hooks collect activations in a global
model = new_gpt()
activations = {}
for name, block in model.transformer.h.named_children():
    block.mlp.register_forward_hook(lambda module, args, output, name=name: activations.update({name: output}))


@torch.no_grad()
def probe(ids):
    model(ids)
    return dict(activations)


result = list(ex_all.map(probe, torch.arange(4, 10).view(3, 1, 2)))

# %% a trained model keeps its tied weights, with gradient checkpointing
model = new_gpt()
model.gradient_checkpointing_enable()
ids = torch.arange(4, 12).view(2, 4)


def train(model, ids, rate):
    model = copy.deepcopy(model).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 1, 4)
    for _ in range(3):
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model.eval()


trained = list(ex.map(train, itertools.repeat(model), itertools.repeat(ids), [0.001, 0.01]))
result = [(one(ids).logits, one.lm_head.weight is one.transformer.wte.weight, one.device) for one in trained]


# %% the script's own model class is saved in a task and loaded in another
class ScaledConfig(transformers.PretrainedConfig):
    model_type = "scaled"

    def __init__(self, scale=1.0, **kwargs):
        self.scale = scale
        super().__init__(**kwargs)


class Scaled(transformers.PreTrainedModel):
    config_class = ScaledConfig

    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(3, 2)
        self.post_init()

    def forward(self, x):
        return self.layer(x) * self.config.scale


ex.submit(Scaled(ScaledConfig(scale=30.0)).save_pretrained, tmp).result()
result = ex.submit(lambda x: Scaled.from_pretrained(tmp).to(x.device)(x).detach(), torch.ones(3)).result()

# %% per_worker loads a saved model
from gpupool import per_worker

BertModel(bert_config()).save_pretrained(tmp)
tokenizer.save_pretrained(tmp)


@per_worker
def load(path):
    return transformers.AutoTokenizer.from_pretrained(path), AutoModel.from_pretrained(path).to(device())


def embed(text):
    tokenizer, model = load(tmp)
    return model(tokenizer(text, return_tensors="pt").input_ids.to(model.device)).pooler_output.detach()


result = list(ex.map(embed, TEXTS))

# %% Trainer with the script's loss and metric
import accelerate  # noqa: F401

rows = [{**tokenizer(text), "label": index % 2} for index, text in enumerate(TEXTS)]
WEIGHT = 0.5


class WeightedTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        outputs = model(**inputs)
        return (outputs.loss * WEIGHT, outputs) if return_outputs else outputs.loss * WEIGHT


def fit(model):
    arguments = transformers.TrainingArguments(
        str(tmp), max_steps=2, optim="sgd", learning_rate=0.1, report_to=[], use_cpu=device().type == "cpu"
    )
    trainer = WeightedTrainer(
        model,
        arguments,
        data_collator=transformers.DataCollatorWithPadding(tokenizer),
        train_dataset=rows,
        compute_metrics=lambda outputs: {"mean": float(outputs.predictions.mean())},
    )
    return trainer.train().training_loss, trainer.evaluate(rows)["eval_mean"], trainer.model


loss, mean, trained = ex.submit(fit, BertForSequenceClassification(bert_config())).result()
result = loss, mean, trained(torch.tensor([[4, 5]])).logits


# %% attentions of a model that only the worker has built
def build(seed):
    torch.manual_seed(seed)
    config = transformers.DistilBertConfig(vocab_size=12, n_layers=1, n_heads=1, dim=4, hidden_dim=4)
    return transformers.DistilBertModel(config)


model = ex.submit(build, 0).result().eval()
model.set_attn_implementation("eager")
result = model(torch.tensor([[4, 5]]), output_attentions=True).attentions
