"""Values that must make the trip to a worker and back."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

from gpupool import current_worker
from tests.support.tasks import LARGE, SMALL, identity
from tests.support.tensors import DTYPES, assert_identical, layout, noise

pytestmark = pytest.mark.contract

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Frozen:
    values: torch.Tensor
    name: str = dataclasses.field(default="frozen", init=False)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    values: torch.Tensor


class Tagged(torch.Tensor):
    pass


@pytest.fixture
def trip(solo):
    return lambda value: solo.submit(identity, value).result()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_arrives_bit_for_bit(trip, dtype):
    flat = noise(70_000, dtype)
    tensors = [flat, flat[3:40], flat[:0], flat[:0].view(2, 0, 3), flat[5], flat[::5000]]
    for tensor in tensors:
        assert_identical(trip(tensor), tensor)


@pytest.mark.parametrize("size", [1, LARGE])
def test_lazy_conjugates_and_negatives_keep_their_sign(solo, size):
    z = torch.full((size,), 1 + 2j)
    assert solo.submit(lambda a, b: (a[0].item(), b[0].item()), z.conj(), z.conj().imag).result() == (
        1 - 2j,
        -2,
    )
    plain, conjugate, imaginary = solo.submit(lambda z: (z, z.conj(), z.conj().imag), z).result()
    assert (plain[-1].item(), conjugate[-1].item(), imaginary[-1].item()) == (1 + 2j, 1 - 2j, -2)


def test_small_views_of_a_huge_tensor_travel_alone(solo):
    def task(*views):
        return [view.tolist() for view in views], sum(view.untyped_storage().nbytes() for view in views)

    big = torch.empty(100_000_000)
    views = big[:4], big[-4:], big[7::25_000_000]
    for number, view in enumerate(views):
        view.copy_(torch.arange(4) + 10 * number)
    values, travelled = solo.submit(task, *views).result()
    assert values == [view.tolist() for view in views]
    assert travelled < 100_000
    returned = solo.submit(lambda: torch.ones(1_000_000)[:4]).result()
    assert returned.untyped_storage().nbytes() < 100_000


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_views_still_alias_in_both_directions(solo, zeros, size):
    def task(view, nested, again):
        view += 1
        return nested["whole"] is again, again, view

    whole = zeros(size)
    same, got, view = solo.submit(task, whole[2:4], {"whole": whole}, again=whole).result()
    assert same
    assert got[:5].tolist() == [0, 0, 1, 1, 0]
    view += 1
    assert got[:5].tolist() == [0, 0, 2, 2, 0]


def test_views_of_different_dtypes_still_alias(solo):
    whole = torch.zeros(4, dtype=torch.int32)
    task = solo.submit(lambda raw, part: (raw.fill_(1), part)[1], whole.view(torch.uint8)[1:], whole[1:])
    assert task.result().tolist() == [0x01010101] * 3


def test_tied_weights_stay_tied(solo):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    tied, got = solo.submit(lambda m: (m[0].weight is m[1].weight, m), model).result()
    assert tied
    assert got[0].weight is got[1].weight


LAYOUTS = {
    "transposed": lambda x: x.transpose(1, 3),
    "stepped": lambda x: x[..., ::2],
    "offset": lambda x: x[1:, 1:],
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "broadcast": lambda x: x[:, :1].expand(-1, 5, -1, -1),
    "overlapping": lambda x: x.flatten().unfold(0, 4, 2),
}


@pytest.mark.parametrize("side", [4, 128])
@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_are_kept(solo, name, side):
    tensor = LAYOUTS[name](torch.rand(2, 3, side, side))
    seen, got = solo.submit(lambda x: (layout(x), x), tensor).result()
    assert_identical(got, tensor)
    assert seen == layout(got) == layout(tensor)


def test_a_thin_view_is_packed_in_the_order_of_its_dimensions(trip):
    thin = torch.rand(500, 500)[::10, ::10].T
    got = trip(thin)
    assert_identical(got, thin)
    assert got.stride() == (1, 50)


def test_an_expanded_tensor_stays_small(trip):
    got = trip(torch.ones(1).expand(10**9))
    assert (got.shape, got.stride(), got[-1].item()) == ((10**9,), (0,), 1)
    assert got.untyped_storage().nbytes() < 100_000


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("kind", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_sparse_tensors(trip, kind):
    dense = torch.eye(4) * 3
    got = trip(dense.to_sparse(layout=kind))
    assert got.layout == kind
    assert_identical(got.to_dense(), dense)


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize("per_channel", [False, True])
def test_quantized_tensors(trip, per_channel):
    x = torch.rand(2, 5)
    if per_channel:
        tensor = torch.quantize_per_channel(x, torch.tensor([0.1, 0.2]), torch.tensor([0, 1]), 0, torch.qint8)
    else:
        tensor = torch.quantize_per_tensor(x, 0.1, 3, torch.quint8)
    got = trip(tensor)
    assert (got.dtype, got.qscheme()) == (tensor.dtype, tensor.qscheme())
    assert_identical(got.dequantize(), tensor.dequantize())


@pytest.mark.parametrize("kind", [Tagged, nn.Parameter, torch.Tensor])
def test_subclasses_and_attributes(trip, kind):
    tensor = nn.Parameter(torch.rand(3)) if kind is nn.Parameter else torch.rand(3).as_subclass(kind)
    tensor.unit = "metres"
    got = trip(tensor)
    assert (type(got), got.unit, got.tolist()) == (kind, "metres", tensor.tolist())


@pytest.mark.not_on_ray("it needs 24 GB free, since both nodes' copies are on this machine", unless_free=24 << 30)
def test_a_tensor_over_two_gibibytes(new_pool):
    tensor, marks = torch.empty(2**31 + 8, dtype=torch.uint8), [0, 2**30, 2**31 - 1, 2**31, -1]
    tensor[marks] = torch.arange(1, 6, dtype=torch.uint8)
    got = new_pool(devices=None).submit(identity, tensor).result()
    assert (got.shape, got[marks].tolist()) == (tensor.shape, [1, 2, 3, 4, 5])


def test_a_graph_stays_behind_and_the_values_travel(solo):
    model, x = nn.Linear(3, 2), torch.rand(4, 3, requires_grad=True) * 2
    got = solo.submit(lambda model, x: model(x), model, x).result()
    assert (got.grad_fn, got.requires_grad) == (None, False)
    torch.testing.assert_close(got, model(x).detach())


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("make", [nn.Parameter, torch.clone])
def test_a_leaf_keeps_its_type_flag_and_gradient(solo, make, requires_grad):
    leaf = make(torch.ones(3)).requires_grad_(requires_grad)
    leaf.grad = torch.full((3,), 2.0)
    seen, got = solo.submit(lambda x: ((type(x), x.requires_grad, (x + x.grad).tolist()), x), leaf).result()
    assert seen == (type(leaf), requires_grad, [3, 3, 3])
    assert (got.requires_grad, got.is_leaf) == (requires_grad, True)
    assert_identical(got, leaf)
    assert_identical(got.grad, leaf.grad)


def test_a_model_returned_after_backward_has_its_gradients(solo):
    got = solo.submit(lambda m, x: m(x).sum().backward() or m, nn.Linear(2, 1), torch.ones(3, 2)).result()
    assert (got.weight.grad.tolist(), got.bias.grad.tolist()) == ([[3, 3]], [3])


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_inference_tensors_become_ordinary(solo, size):
    def task(x):
        x += 1
        with torch.inference_mode():
            return x.is_inference(), x + 1

    with torch.inference_mode():
        tensor = torch.zeros(size)
    was_inference, got = solo.submit(task, tensor).result()
    assert (was_inference, got.is_inference()) == (False, False)
    assert got.add_(1).unique().item() == 3


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("wrap", [torch.jit.script, nn.utils.parametrizations.weight_norm])
def test_scripted_and_parametrized_modules_run(solo, wrap):
    model, x = nn.Linear(3, 2), torch.rand(4, 3)
    expected = model(x).detach()
    torch.testing.assert_close(solo.submit(lambda m, x: m(x), wrap(model), x).result(), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: Point(x, [x, None]),
        Frozen,
        Slotted,
        lambda x: collections.defaultdict(list, key=[x]),
        lambda x: collections.OrderedDict(b=x, a=(x, {b"raw"})),
        lambda x: collections.deque([x], maxlen=3),
        lambda x: x.max(dim=0),
        lambda x: (x.shape, x.dtype, x.device, np.float32(2), bytearray(b"raw")),
    ],
    ids=["namedtuple", "frozen", "slots", "defaultdict", "ordered", "deque", "structseq", "no tensor"],
)
def test_containers_keep_their_types_and_structure(trip, make):
    value = make(torch.arange(3))
    got = trip(value)
    assert (type(got), repr(got)) == (type(value), repr(value))


def test_a_state_dict_keeps_its_metadata(trip):
    state = nn.BatchNorm1d(3).state_dict()
    got = trip(state)
    assert (type(got), list(got), got._metadata) == (type(state), list(state), state._metadata)
    torch.testing.assert_close(got, state)


def test_a_list_that_holds_itself(trip):
    loop = [torch.ones(1)]
    loop.append(loop)
    got = trip(loop)
    assert got[1] is got
    assert got[0].item() == 1


def test_large_values_that_are_not_tensors(trip):
    value = [b"b" * 5_000_000, "s" * 5_000_000, list(range(100_000))]
    assert trip(value) == value


def test_thousands_of_tensors_in_one_call(trip):
    assert [x.item() for x in trip([torch.tensor(i) for i in range(3000)])] == list(range(3000))


ARRAYS = {
    "plain": identity,
    "fortran": np.asfortranarray,
    "negative strides": lambda a: a[::-1, ::-2],
    "read only": lambda a: np.frombuffer(a.tobytes()),
    "big endian": lambda a: a.astype(">f4"),
    "object": lambda a: a[:3].astype(object),
    "text": lambda a: a[:3].astype("U8"),
    "dates": lambda a: a.astype("int64").astype("datetime64[s]"),
    "records": lambda a: a.view([("x", "f8"), ("y", "i8")]),
    "empty": lambda a: a[:0],
    "no dimensions": lambda a: np.array(a[1, 1]),
}


@pytest.mark.parametrize("side", [4, 400])
@pytest.mark.parametrize("name", [*ARRAYS, "memmap"])
def test_arrays_arrive_equal_and_writable(solo, tmp_path, name, side):
    array = np.arange(float(side * side)).reshape(side, side)
    if name == "memmap":
        np.save(tmp_path / "array.npy", array)
        array = np.load(tmp_path / "array.npy", mmap_mode="r")
    else:
        array = ARRAYS[name](array)
    writable, got = solo.submit(lambda a: (a.flags.writeable, a), array).result()
    assert (writable, got.flags.writeable) == (True, True)
    assert isinstance(got, np.ndarray)
    assert (got.dtype, got.shape) == (array.dtype, array.shape)
    assert np.array_equal(got, array)
    assert got.flags.f_contiguous or not array.flags.f_contiguous


def test_a_masked_array_keeps_its_mask(trip):
    assert trip(np.ma.masked_less(np.arange(4), 2)).tolist() == [None, None, 2, 3]


def test_a_module_keeps_its_hooks_and_its_empty_ones_are_its_own(solo):
    def task(model):
        model[1].register_forward_hook(lambda module, args, output: output + 1)
        return model(torch.ones(1)).item(), list(vars(model[2]))

    model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Identity(), torch.nn.Identity())
    model[0].register_forward_hook(lambda module, args, output: output * 10)
    assert solo.submit(task, model).result() == (11, list(vars(model[2])))


def test_a_submodule_with_its_own_way_to_move_is_asked_to(solo):
    class Repacks(torch.nn.Linear):
        def _apply(self, fn):
            self.was_moved = True
            return super()._apply(fn)

    assert solo.submit(lambda model: model[0].was_moved, torch.nn.Sequential(Repacks(1, 1))).result()


def test_a_module_with_its_own_pickling_is_moved_once_it_is_rebuilt(solo):
    class Rebuilds(torch.nn.Linear):
        def __setstate__(self, state):
            super().__init__(1, 1)

    device, expected = solo.submit(
        lambda model: (model.weight.device, current_worker().device), Rebuilds(1, 1)
    ).result()
    assert device == expected


def test_the_optimizer_of_a_frozen_model_follows_it(solo):
    def task(model, optimizer):
        return optimizer.state[model.weight]["exp_avg"].device == model.weight.device == current_worker().device

    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.state[model.weight].update(step=torch.tensor(1.0), exp_avg=torch.zeros(1, 1))
    assert solo.submit(task, model.requires_grad_(False), optimizer).result()
