"""The programs in the README and in docs/, run as a reader would run them, and the links between the pages.

A page's `python` blocks, in order, are one program, and every one of them runs. Code that is not meant to run is fenced
as `text`. A comment after a `print` is the line that it prints. It may go on with a colon and a remark, and if it ends
with "on a GPU" it is checked only on one.
"""

import os
import re
import textwrap

import pytest

from tests.conftest import has_gpu
from tests.support.scripts import ROOT, run_script

# The names that a page leaves to its reader.
GIVEN = {
    "README.md": """
import torch
from PIL import Image
model = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 1), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
batches = torch.randn(8, 3, 4, 4).split(2)
paths = ["a.jpg", "b.jpg"]
for path in paths:
    Image.new("RGB", (8, 8)).save(path)
train = lambda lr: lr
"""
}
# What a page imports beyond the `test` extra.
LIBRARIES = {"docs/run-batch-inference.md": ["pandas", "pyarrow"], "docs/set-up-workers.md": ["pandas"]}
ONLY_ON_A_GPU = " on a GPU"


def program_in(text):
    blocks = re.findall(r"^ *```(?:py|python3?)\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL)
    return "\n".join(map(textwrap.dedent, blocks))


def first_not_printed(program, output):
    """The first comment after a `print` that `output` does not bear out, in order, or None."""
    lines = iter(output.splitlines())
    for comment in re.findall(r"^ *print\(.*\)  # (.*)$", program, re.MULTILINE):
        if comment.endswith(ONLY_ON_A_GPU) and not has_gpu():
            continue
        stated = comment.removesuffix(ONLY_ON_A_GPU)
        if not any(f"{stated}: ".startswith(f"{line}: ") for line in lines):
            return comment
    return None


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TEXTS = {page.relative_to(ROOT).as_posix(): page.read_text("utf-8") for page in PAGES}
PROGRAMS = {name: program for name, text in TEXTS.items() if (program := program_in(text))}
FOR_A_CLUSTER = [name for name, program in PROGRAMS.items() if "gpupool.ray" in program]


def assert_runs(page, folder, **env):
    for library in LIBRARIES.get(page, []):
        pytest.importorskip(library)
    program = GIVEN.get(page, "") + PROGRAMS[page]
    output = run_script(folder, program, **env).stdout
    assert first_not_printed(program, output) is None, output


@pytest.mark.parametrize("page", [name for name in PROGRAMS if name not in FOR_A_CLUSTER])
def test_a_page_runs_and_prints_what_it_says(page, tmp_path):
    assert_runs(page, tmp_path)


@pytest.mark.also_ray
@pytest.mark.smoke
@pytest.mark.parametrize("page", FOR_A_CLUSTER)
def test_a_page_about_ray_runs_on_a_cluster(page, tmp_path):
    if "CLUSTER_UNDER_TEST" not in os.environ:
        pytest.skip("needs the cluster that .ci/ray starts")
    assert_runs(page, tmp_path, RAY_ADDRESS=os.environ["CLUSTER_UNDER_TEST"])


def test_the_programs_are_found():
    assert {"README.md", "docs/getting-started.md"} <= PROGRAMS.keys()
    assert "docs/run-on-a-ray-cluster.md" in FOR_A_CLUSTER


@pytest.mark.parametrize(("output", "missing"), [("1\nmore\n2\n", None), ("2\n1\n", "2: a remark"), ("11\n2\n", "1")])
def test_output_that_is_wrong_or_out_of_order_is_noticed(output, missing):
    assert first_not_printed("print(a)  # 1\nprint(b)  # 2: a remark\n", output) == missing


def without_code(text):
    return re.sub(r"^ *```.*?^ *```", "", text, flags=re.MULTILINE | re.DOTALL)


def links_in(text):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", without_code(text)) if "://" not in link]


def anchors_in(text):
    """The anchors that GitHub gives to the headings."""
    headings = re.findall(r"^#+ (.*)$", without_code(text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_in(target.read_text("utf-8")))


@pytest.mark.parametrize("page", TEXTS)
def test_a_pages_links_lead_to_files_and_headings(page):
    assert [link for link in links_in(TEXTS[page]) if not leads_somewhere(link, ROOT / page)] == []


def test_the_readme_lists_every_page():
    assert TEXTS.keys() - set(links_in(TEXTS["README.md"])) == {"README.md"}
