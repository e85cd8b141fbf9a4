import enum
from typing import Annotated, Generic, Literal, TypeVar

import pydantic
import torch
from pydantic import BaseModel, Field, PrivateAttr, computed_field, field_validator, model_validator

LONGEST = 8


class Split(str, enum.Enum):
    TRAIN = "train"
    TEST = "test"


class Sample(BaseModel):
    text: str
    split: Split = Split.TRAIN
    tags: list[str] = Field(default_factory=lambda: ["new"])

    @field_validator("text")
    @classmethod
    def is_short(cls, text):
        if len(text) > LONGEST:
            raise ValueError(f"longer than {LONGEST}")
        return text.strip()

    @computed_field
    @property
    def length(self) -> int:
        return len(self.text)


# %% validators read a global, and their errors come back
def outcome(future):
    if isinstance(future.exception(), pydantic.ValidationError):
        return [(error["loc"], error["msg"]) for error in future.exception().errors()]
    sample = future.result()
    return sample.model_dump_json(), sample == Sample(text="good"), sample.split is Split.TRAIN


rows = [{"text": " good "}, {"text": "far too long"}, {"text": "a", "split": "other"}]
result = [outcome(ex.submit(Sample.model_validate, row)) for row in rows]
LONGEST = 20
result += [outcome(ex.submit(lambda row: Sample(**row), row)) for row in rows]

# %% generic models are parametrised on either side
T = TypeVar("T")


class Page(BaseModel, Generic[T]):
    items: list[T]


def lengths(page):
    return Page[int](items=[str(sample.length) for sample in page.items])


pages = list(ex.map(lengths, [Page[Sample](items=[{"text": "ab"}, {"text": "abc"}]), Page[Sample](items=[])]))
result = [(page.model_dump(), isinstance(page, Page), page == Page[int](items=page.items)) for page in pages]


# %% a private attribute holds a torch model
class Scorer(BaseModel):
    width: int
    _net = PrivateAttr()
    _calls: int = PrivateAttr(default=3)

    def model_post_init(self, context):
        self._net = torch.nn.Linear(self.width, 1)

    def __call__(self, x):
        return self._net(x).detach() * self._calls


scorer = Scorer(width=2)
result = list(ex_all.map(scorer, torch.ones(2, 2)))
scorer._calls = 5
result.append(ex.submit(lambda: scorer.model_copy(deep=True)).result()(torch.ones(2)))


# %% recursive models, unions and schemas
class Leaf(BaseModel, frozen=True):
    kind: Literal["leaf"] = "leaf"
    value: Annotated[int, Field(ge=0), pydantic.AfterValidator(lambda value: value * 2)]


class Tree(BaseModel):
    kind: Literal["tree"] = "tree"
    children: list[Annotated["Tree | Leaf", Field(discriminator="kind")]]

    @model_validator(mode="after")
    def is_not_empty(self):
        assert self.children
        return self


adapter = pydantic.TypeAdapter(list[Tree])
text = '[{"children": [{"kind": "leaf", "value": 1}, {"kind": "tree", "children": [{"kind": "leaf", "value": 2}]}]}]'
(tree,) = ex.submit(adapter.validate_json, text).result()
result = tree.model_dump(), tree.children[0] in {Leaf(value=1)}, ex.submit(Tree.model_json_schema).result()


# %% validate_call, a dataclass and a model made at run time
@pydantic.dataclasses.dataclass
class Options:
    repeat: int = Field(default=2, gt=0)


Answer = pydantic.create_model("Answer", text=(str, ...), options=(Options, ...))


@pydantic.validate_call
def answer(sample: Sample, options: Options):
    return Answer(text=sample.text * options.repeat, options=options)


result = [one.model_dump() for one in ex.map(answer, [{"text": "a"}, Sample(text="b")], [{"repeat": "3"}, Options()])]


# %% models that main() defines beside its pool
def main(pool):
    class Unit(BaseModel):
        name: str

    class Reading(BaseModel):
        unit: "Unit"
        value: float

    @pydantic.validate_call
    def double(reading: Reading):
        return reading.model_copy(update={"value": reading.value * 2})

    return [one.model_dump() for one in pool.map(double, [{"unit": {"name": "m"}, "value": "1.5"}])]


result = main(ex)
