"""Models and a tokenizer that need no download. They have no dropout, whose numbers depend on the device."""

import tokenizers
import transformers

TEXTS = ["good film", "bad film", "the film was not good", "very very bad"]
_WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", "film", "the", "was", "not", "very", "long"]
# Wide initial weights keep the scores of tokens far enough apart for every device to choose the same.
_COMMON = {"vocab_size": len(_WORDS), "initializer_range": 0.3, "pad_token_id": 0}


def new_tokenizer():
    vocabulary = {word: index for index, word in enumerate(_WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    options = {"model_max_length": 32, "model_input_names": ["input_ids", "attention_mask"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]", **options)


def bert_config(**options):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return transformers.BertConfig(max_position_embeddings=32, **sizes, **dropout, **_COMMON, **options)


def new_gpt():
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32}
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(bos_token_id=2, eos_token_id=3, **sizes, **dropout, **_COMMON)
    return transformers.GPT2LMHeadModel(config).eval()
