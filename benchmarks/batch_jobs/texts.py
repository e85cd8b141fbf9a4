"""Paragraphs of Python's language reference to MiniLM's vectors."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer, BertModel

BATCH_SIZE = 512
OPTIONS = {"pad": 0}
_MOST_TOKENS = 256


def make(folder: Path, model: str) -> tuple[list[str], str]:
    """The items, and a folder with the model, since some contenders have no network."""
    if not Path(model).is_dir():
        from sentence_transformers import SentenceTransformer

        SentenceTransformer(model, device="cpu").save(model := str(folder / "model"))
    paragraphs = (" ".join(paragraph.split()) for text in topics.values() for paragraph in text.split("\n\n"))
    return list(dict.fromkeys(paragraph for paragraph in paragraphs if len(paragraph) > 60)), model


class Tokenize:
    def __init__(self, model: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(model)

    def __call__(self, text: str) -> Any:
        return self.tokenizer(text, truncation=True, max_length=_MOST_TOKENS)


preprocessor = Tokenize


def collate(rows: list[Any]) -> dict[str, torch.Tensor]:
    width = max(len(row["input_ids"]) for row in rows)
    padded = {key: [list(row[key]) + [0] * (width - len(row[key])) for row in rows] for key in rows[0]}
    return {key: torch.from_numpy(np.array(lists)) for key, lists in padded.items()}


class Model(torch.nn.Module):
    def __init__(self, name: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.net = BertModel.from_pretrained(name, dtype=dtype).eval()

    @torch.inference_mode()
    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        states = self.net(**batch).last_hidden_state
        mask = batch["attention_mask"].to(states.dtype).unsqueeze(1)
        return torch.nn.functional.normalize((mask / mask.sum(2, keepdim=True) @ states).squeeze(1))

    reference = forward


def agreement(got: np.ndarray, right: np.ndarray) -> float:
    """The share of vectors that are equal, to half precision."""
    return float((np.abs(got.astype(np.float32) - right).max(1) < 5e-3).mean())
