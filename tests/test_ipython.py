"""gpupool in a real Jupyter kernel. The tests share one, and the last restarts it."""

import base64
import pickle

import pytest

from tests.support import leaks
from tests.support.faults import wait_until_gone
from tests.support.kernels import running_kernel

pytestmark = pytest.mark.also_windows

FIRST_CELL = """
    import concurrent.futures, logging, os, pickle, sys, threading, traceback, uuid, warnings
    from gpupool import GPUPoolExecutor, per_worker
    from tests.support.forms import SLOWNESS
    from tests.support.gates import eventually

    @per_worker
    def load():
        return uuid.uuid4().hex

    def models(gate):
        futures = [ex.submit(lambda: (gate.meet(2), load())) for _ in range(2)]
        return sorted(future.result(20 * SLOWNESS) for future in futures)

    def arrive_once_waiting(gate):
        def waiting():
            stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident])
            return any(frame.f_code.co_name == "result" for frame, _ in stack)

        threading.Thread(target=lambda: eventually(waiting) and gate.arrive()).start()

    ex = GPUPoolExecutor(2)
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with running_kernel(tmp_path_factory.mktemp("notebook")) as kernel:
        kernel.run(FIRST_CELL)
        yield kernel


@pytest.fixture
def named_gates(kernel, gates):
    """Makes a gate for each name, which the kernel knows by that name."""

    def make(*names):
        made = {name: gates() for name in names}
        kernel.run(f"globals().update(pickle.loads({pickle.dumps(made)!r}))")
        return made.values()

    return make


def test_a_module_from_writefile_is_imported_and_follows_autoreload(kernel):
    source = """
        %%writefile beside.py
        import uuid
        from gpupool import per_worker

        @per_worker
        def load(): return uuid.uuid4().hex

        def answer(): return {}
        def model(): return load()
    """
    kernel.run("%load_ext autoreload\n%autoreload 2\none = GPUPoolExecutor(1)")
    kernel.run(source.format(1))
    kernel.run("import beside\nfrom beside import answer")
    model = kernel.value("one.submit(beside.model).result()")
    for version in (10, 200):
        kernel.run(source.format(version))
        cell = kernel.run("[one.submit(f).result() for f in (answer, beside.answer, lambda: answer())]")
        assert (cell.shown["text/plain"], cell.stderr) == (str([version] * 3), "")
    assert kernel.value("one.submit(beside.model).result()") == model
    kernel.run("%autoreload 0\none.shutdown()")


def test_editing_a_cell_keeps_the_model(kernel, named_gates):
    named_gates("before", "after")
    loaded = kernel.value("models(before)")
    for edit in range(3):
        assert kernel.value(f"def task(): return len(load()) + {edit}\nex.submit(task).result()") == str(32 + edit)
    assert kernel.value("models(after)") == loaded


def test_a_traceback_shows_the_cells_source(kernel):
    kernel.run("class Refused(Exception): pass\ndef refuse():\n    raise Refused('not ' + 'today')")
    assert "raise Refused('not ' + 'today')" in kernel.run("ex.submit(refuse).result()", error="Refused").traceback


def test_output_comes_once_and_before_the_result(kernel):
    cell = kernel.run("""
        def noisy():
            print("print" + "ed")
            warnings.warn("warn" + "ed")
            logging.getLogger("project").warning("logg" + "ed")
            return 42
        ex.submit(noisy).result()
    """)
    assert (cell.stdout, cell.stderr.count("UserWarning: warned"), cell.stderr.count("logged")) == ("printed\n", 1, 1)
    assert cell.text.endswith("42")


def test_output_lands_in_the_cell_that_submitted_the_task(kernel, named_gates):
    named_gates("held")
    first = kernel.run("late = ex.submit(lambda: print(held.hold('first')))")
    second = kernel.run("ex.submit(print, 'second').result(); held.open(); late.result(); print('own')")
    assert second.stdout == "second\nown\n"
    kernel.read_until(lambda: first.stdout.endswith("\n"))
    assert first.stdout == "first\n"


def bundles(cell):
    return [content["data"] for kind, content in cell.displays if kind == "display_data"]


def test_only_a_task_that_displays_or_plots_imports_what_that_needs(kernel):
    kernel.run("new = GPUPoolExecutor(1, devices='cpu')")
    assert kernel.value("new.submit(lambda: {'IPython', 'matplotlib'} & set(sys.modules)).result()") == "set()"
    assert kernel.run("with new: new.submit(lambda: display('builtin')).result()").text == "'builtin'"


def test_a_task_displays_rich_objects_in_order_with_its_prints(kernel):
    cell = kernel.run("""
        import IPython.display

        class Table:
            def __repr__(self): return "table"
            def _repr_html_(self): return f"<b>{os.getpid() != CALLER}</b>"

        def show(imported):
            print("one", end="")
            display(Table())
            print("two")
            imported(IPython.display.Markdown("# three"), metadata={"own": 1})
            IPython.display.display_html("<i>four</i>", raw=True)

        CALLER = os.getpid()
        ex.submit(show, IPython.display.display).result()
    """)
    assert cell.text == "one\ntabletwo\n<IPython.core.display.Markdown object>"
    table, markdown, html = bundles(cell)
    assert (table["text/html"], markdown["text/markdown"]) == ("<b>True</b>", "# three")
    assert (html, cell.displays[1][1]["metadata"]) == ({"text/html": "<i>four</i>"}, {"own": 1})


def test_a_task_updates_and_clears_in_the_cell_that_submitted_it(kernel, named_gates):
    named_gates("held")
    first = kernel.run("""
        def animate():
            from IPython.display import clear_output
            display(held.hold(1), display_id=True).update(2)
            clear_output(wait=True)
        late = ex.submit(animate)
    """)
    assert kernel.run("held.open(); late.result()").displays == []
    assert [kind for kind, _ in first.displays] == ["display_data", "update_display_data", "clear_output"]
    shown, updated, cleared = (content for _, content in first.displays)
    assert shown["transient"]["display_id"] == updated["transient"]["display_id"]
    assert (updated["data"], cleared) == ({"text/plain": "2"}, {"wait": True})


def test_a_cpu_stage_displays_too(kernel):
    cell = kernel.run("rows = list(ex.map_batches(abs, [7], preprocess=lambda n: display(n) or n, cpu_workers=2))")
    assert bundles(cell) == [{"text/plain": "7"}]


def test_a_figure_is_shown_once_and_no_later_task_draws_on_it(kernel):
    pytest.importorskip("matplotlib")
    cell = kernel.run("""
        def plot(show):
            import matplotlib.pyplot as plt
            plt.plot([1, 2])
            lines = len(plt.gca().lines)
            if show:
                plt.show()
                plt.show()
            return lines

        def plot_in_steps():
            for _ in range(3):
                yield plot(show=False)

        with GPUPoolExecutor(1, devices="cpu") as one:
            print(*one.map(plot, [False, True, True]), *one.stream(plot_in_steps), one.submit(plot, False).result())
    """)
    assert (cell.stdout, cell.stderr) == ("1 1 1 1 2 3 1\n", "")
    assert [base64.b64decode(bundle["image/png"])[1:4] for bundle in bundles(cell)] == [b"PNG"] * 2


def test_the_bars_of_a_cells_tasks_each_have_a_line(kernel, named_gates):
    pytest.importorskip("tqdm")
    (held,) = named_gates("held")
    cell = kernel.start("""
        def train(kind):
            import importlib
            for step in importlib.import_module(f"tqdm.{kind}").trange(2, desc=kind, mininterval=0):
                step and held.hold()
        done = list(ex.map(train, ["auto", "notebook"]))
    """)

    def panel():
        return cell.displays[-1][1]["data"]["text/plain"].splitlines() if cell.displays else []

    kernel.read_until(lambda: sum("1/2" in line for line in panel()) == 2)
    assert sorted(line.partition(":")[0] for line in panel()) == ["auto", "notebook"]
    held.open()
    kernel.finish(cell)
    assert (panel(), len(bundles(cell))) == ([], 1)
    assert sorted(line.partition("|")[0] for line in cell.stderr.split("\n")) == ["", "auto: 100%", "notebook: 100%"]


def test_a_pool_is_displayed_as_a_table(kernel):
    pid, shown = kernel.value("ex.submit(os.getpid).result()"), kernel.run("ex").shown
    assert pid in shown["text/plain"] and pid in shown["text/html"] and "<table" in shown["text/html"]


@pytest.mark.parametrize(
    ("earlier", "interrupted"),
    [
        ("", "futures = [ex.submit(held.hold) for _ in range(9)]; ready.arrive(); futures[0].result()"),
        ("", "futures = [ex.submit(held.hold) for _ in range(9)]; ready.arrive(); concurrent.futures.wait(futures)"),
        ("", "results = ex.map(held.hold, range(9)); ready.arrive(); list(results)"),
        ("future = ex.submit(held.hold)", "arrive_once_waiting(ready); future.result()"),
    ],
    ids=["result", "wait", "map", "an earlier cell's future"],
)
def test_an_interrupt_stops_the_work_and_keeps_the_model(kernel, named_gates, earlier, interrupted):
    held, ready, *_ = named_gates("held", "ready", "before", "after")
    loaded = kernel.value(f"loaded = models(before)\n{earlier}\nloaded")
    cell = kernel.start(interrupted)
    running = held.wait_for(1 if earlier else 2)
    ready.wait_for()
    kernel.interrupt()
    kernel.finish(cell, error="KeyboardInterrupt")
    assert kernel.value("models(after)") == loaded
    assert held.arrivals() == running


def test_map_batches_takes_a_cells_functions_and_an_interrupt_stops_it(kernel, named_gates):
    held, *_ = named_gates("held", "before", "after")
    kernel.run("""
        def parse(text): return held.hold(0) if text == "held" else int(text)
        def scale(batch): return batch * FACTOR
        def label(text, row): return f"{text}: {row}"
        def run(texts): return list(ex.map_batches(scale, texts, preprocess=parse, postprocess=label, batch_size=2))
        FACTOR = 10
    """)
    assert kernel.value("run(['1', '2', '3'])") == str(["1: 10", "2: 20", "3: 30"])
    loaded = kernel.value("models(before)")
    cell = kernel.start("run(['held'] * 1000)")
    held.wait_for()
    kernel.interrupt()
    kernel.finish(cell, error="KeyboardInterrupt")
    # The gate is still shut, so these need CPU workers that have left it.
    assert kernel.value("FACTOR = 2; set(run(['4'] * 1000))") == str({"4: 8"})
    assert not held.was_given_up_on()
    assert kernel.value("models(after)") == loaded


def test_an_interrupt_spares_the_work_of_other_cells(kernel, named_gates):
    background, held = named_gates("background", "held")
    kernel.run("training = ex.submit(background.hold, 'trained')")
    background.wait_for()
    cell = kernel.start("ex.submit(held.hold).result()")
    held.wait_for()
    kernel.interrupt()
    kernel.finish(cell, error="KeyboardInterrupt")
    assert kernel.value("ex.submit(int).result(20); background.open(); training.result(20)") == "'trained'"


@pytest.mark.parametrize("last_line", ["", "again"], ids=["plain", "displayed"])
def test_rerunning_the_cell_that_makes_a_pool_ends_the_old_workers(kernel, last_line):
    source = f"again = GPUPoolExecutor(1)\nprint(again.submit(os.getpid).result())\n{last_line}"
    kept = int(kernel.run(source).stdout)
    kernel.run("still_wanted = again")
    *old, new = [int(kernel.run(source).stdout) for _ in range(3)]
    wait_until_gone(*old)
    assert kernel.value("[one.submit(os.getpid).result() for one in (still_wanted, again)]") == str([kept, new])


def test_a_restart_ends_every_worker_even_a_busy_one(kernel, named_gates):
    met, held = named_gates("met", "held")
    kernel.run("models(met); ex.submit(held.hold)")
    held.wait_for()
    assert all(map(leaks.is_alive, met.arrivals()))
    server = int(kernel.value("ex.submit(os.getppid).result()"))
    kernel.restart()
    wait_until_gone(server, *met.arrivals())
