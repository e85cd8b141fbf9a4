import numpy as np
import pandas as pd
import sklearn
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin, clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(40, 3)), columns=list("abc"))
y = (X.a + X.b > 0).astype(int)


class Clip(TransformerMixin, BaseEstimator):
    def __init__(self, quantile=0.9):
        self.quantile = quantile

    def fit(self, X, y=None):
        self.limit_ = np.quantile(X, self.quantile)
        return self

    def transform(self, X):
        return np.minimum(X, self.limit_)

    def get_feature_names_out(self, input_features=None):
        return input_features


# %% a pipeline with the script's transformer is fitted on each fold
pipeline = make_pipeline(Clip(), FunctionTransformer(lambda X: X * 2), StandardScaler(), LogisticRegression())
fitted = list(ex.map(lambda fold: clone(pipeline).fit(X.iloc[fold[0]], y.iloc[fold[0]]), KFold(3).split(X)))
result = [(one.predict_proba(X), isinstance(one[0], Clip), repr(one[0])) for one in fitted]

# %% a grid search with the script's scorer is saved by joblib
import joblib


def score(estimator, X, y):
    return -np.abs(estimator.predict(X) - y).mean()


def search(grid):
    found = GridSearchCV(make_pipeline(Clip(), Ridge()), grid, scoring=score, cv=2).fit(X, y)
    joblib.dump(found, tmp / "search.joblib")
    return found.best_params_


best = ex.submit(search, {"clip__quantile": [0.5, 1.0], "ridge__alpha": [0.1, 10.0]}).result()
result = best, joblib.load(tmp / "search.joblib").predict(X)

# %% pandas output follows the caller's configuration
table = X.assign(kind=pd.Categorical(["x", "y"] * 20))
numbers = make_column_selector(dtype_include="number")
columns = make_column_transformer((Clip(), numbers), (OneHotEncoder(sparse_output=False), ["kind"]))
with sklearn.config_context(transform_output="pandas"):
    result = [ex.submit(columns.fit_transform, table).result()]
result.append(ex.submit(columns.fit_transform, table).result())
result.append(ex.submit(Clip().set_output(transform="pandas").fit_transform, X).result())


# %% metadata is routed to the script's estimator
class Majority(ClassifierMixin, BaseEstimator):
    def fit(self, X, y, votes=None):
        self.classes_ = np.unique(y)
        self.label_ = np.bincount(y, votes).argmax()
        return self

    def predict(self, X):
        return np.full(len(X), self.label_)


def validate(votes):
    return cross_val_score(Majority().set_fit_request(votes=True), X, y, cv=KFold(2), params={"votes": votes})


with sklearn.config_context(enable_metadata_routing=True):
    result = list(ex.map(validate, [y * 9 + 1, 10 - y * 9]))

# %% a fitted forest and a sparse text model predict
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer

forest = RandomForestClassifier(3, random_state=np.random.RandomState(0)).fit(X, y)
words = TfidfVectorizer(tokenizer=lambda text: text.split("-"), token_pattern=None).fit(["a-b", "b-c"])
result = [
    *ex.map(forest.predict_proba, [X[:20], X[20:]]),
    *[matrix.toarray() for matrix in ex_all.map(words.transform, [["a-a-c"], ["b"]])],
]
