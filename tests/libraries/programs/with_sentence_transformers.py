import functools

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer, util
from transformers import BertForSequenceClassification, BertModel

from tests.libraries.tiny import TEXTS, bert_config, new_tokenizer

BertModel(bert_config()).save_pretrained(tmp)
new_tokenizer().save_pretrained(tmp)
model = SentenceTransformer(str(tmp))
batches = [TEXTS[:1], TEXTS[1:]]

# %% encode as the function, with options and a prompt
model.prompts["query"] = "good "
result = [
    *ex.map(model.encode, batches),
    *ex.map(functools.partial(model.encode, prompt_name="query", normalize_embeddings=True), batches),
]

# %% semantic search over a global corpus
corpus = model.encode(TEXTS, convert_to_tensor=True)


def search(query):
    return util.semantic_search(model.encode(query, convert_to_tensor=True), corpus, top_k=2)


result = list(ex_all.map(search, TEXTS))


# %% a model that a task loads and trains encodes in the caller
def train(path):
    model = SentenceTransformer(path)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    features = util.batch_to_device(dict(model.tokenizer(TEXTS, padding=True, return_tensors="pt")), model.device)
    model(features)["sentence_embedding"][:, 0].mean().backward()
    optimizer.step()
    return model


trained = ex.submit(train, str(tmp)).result()
result = trained.encode(TEXTS), trained.device

# %% a cross-encoder ranks
BertForSequenceClassification(bert_config(num_labels=1)).save_pretrained(tmp)
ranker = CrossEncoder(str(tmp))
result = list(ex_all.map(lambda query: ranker.predict([(query, text) for text in TEXTS]), TEXTS[:2]))
