"""What a function's instructions say, on whichever Python this is."""

import pytest

from gpupool._code import bytecode


def code_of(body):
    namespace = {}
    exec(f"def function(self, x, key):\n    {body}", namespace)
    return namespace["function"].__code__


FILLS = ["G[key] = x", "G[key + 1] = f(x)", "G[self.name] = x", "G.append(x)", "G[key].append(x)", "lambda: G.add(x)"]
READS = ["return G[key]", "x[key] = G[key]", "x[G[key]] = 1", "x.append(G)", "x[key] = G.get(key)", "y = G; x[key] = 1"]


@pytest.mark.parametrize("body", FILLS + READS)
def test_filling_a_global_is_told_from_reading_it(body):
    assert bytecode.filled_globals(code_of(body)) == ({"G"} if body in FILLS else set())


QUERIES = ["x.query(key)", "x.eval('a + b')", "x[key].query(f'a > {key}')"]
NO_QUERIES = ["x.eval()", "self.query(x)", "return x.eval().cuda()"]


@pytest.mark.parametrize("body", QUERIES + NO_QUERIES)
def test_a_data_frames_query_is_told_from_a_models_methods(body):
    assert bytecode.lookups(code_of(body)).queries == (body in QUERIES)


SEEDS = ["G.seed(key)", "self.g.manual_seed(key)", "x.setstate(key)", "G.bit_generator.state = x"]
NO_SEEDS = ["torch.manual_seed(key)", "np.random.seed(key)", "return x.seed + 1", "f(self.seed)"]


@pytest.mark.parametrize("body", SEEDS + NO_SEEDS)
def test_seeding_a_generator_is_told_from_seeding_the_default_one(body):
    assert bytecode.seeds_a_generator(code_of(body)) == (body in SEEDS)
