import numpy as np
import pandas as pd

df = pd.DataFrame(
    {
        "city": pd.Categorical(list("abcabcab"), categories=list("cbad"), ordered=True),
        "price": np.arange(8.0) ** 2,
        "count": pd.array([1, None, 3, 4, 5, None, 7, 8], dtype="Int64"),
        "note": [f"row {index}" for index in range(8)],
    },
    index=pd.date_range("2024-03-30", periods=8, freq="12h", tz="Europe/Paris"),
)

# %% groups are summarised with the script's function
RATE = 1.2


def summarise(pair):
    city, group = pair
    gross = group.apply(lambda row: row.price * RATE, axis=1)
    return group.assign(gross=gross, label=group.note.str.upper() + city)


result = pd.concat(ex.map(summarise, df.groupby("city", observed=True)))


# %% query and eval read globals that the caller rebinds
def select(frame):
    least = 1  # noqa: F841
    return frame.query("price > @CUT and city in @CITIES").eval("price * @least + @CUT")


result = []
for CUT, CITIES in (3, ["a"]), (10, ["a", "b"]):  # noqa: B007
    result += ex.map(select, [df[:5], df[5:]])


# %% categoricals, pivots and time series keep their types
def report(frame):
    bands = pd.cut(frame.price, [-1, 10, 100])
    pivot = frame.pivot_table("price", index="city", columns=bands, aggfunc="sum", observed=False)
    return pivot, frame.city.cat.codes, frame.city.min(), frame.price.resample("D").mean(), frame["count"].cumsum()


result = ex_all.submit(report, df).result()


# %% a global frame is changed in place between maps
def total(column):
    return float(df[column].sum())


result = list(ex.map(total, ["price", "count"]))
df.loc[df.city == "a", "price"] = -1
df["count"] += 1
result += ex.map(total, ["price", "count"])


# %% rows, a groupby and a subclass as arguments
class Prices(pd.DataFrame):
    _metadata = ["currency"]  # noqa: RUF012

    @property
    def _constructor(self):
        return Prices


prices = Prices(df)
prices.currency = "EUR"
head = ex.submit(lambda frame: frame.head(2), prices).result()
result = [
    list(ex.map(lambda row: f"{row.city} {row.price} {row.Index}", df.itertuples())),
    list(ex.map(lambda pair: pair[1].note, df.iterrows())),
    ex.submit(df.groupby("city", observed=False).agg, spread=("price", lambda x: x.max() - x.min())).result(),
    (isinstance(head, Prices), head.currency, head.price),
]
