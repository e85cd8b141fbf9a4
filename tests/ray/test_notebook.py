"""A notebook whose pool is on the cluster."""

import pytest

from tests.support.kernels import running_kernel


def test_a_task_on_a_node_displays_and_plots_in_the_cell(nodes, tmp_path):
    pytest.importorskip("matplotlib")
    with running_kernel(tmp_path) as kernel:
        cell = kernel.run(f"""
            from gpupool.ray import RayGPUPoolExecutor

            def plot():
                import matplotlib.pyplot as plt
                display("first")
                plt.plot([1, 2])
                plt.show()

            with RayGPUPoolExecutor(address={nodes.address!r}, max_workers=1, devices="cpu") as ex:
                ex.submit(plot).result()
        """)
    assert [set(content["data"]) for _, content in cell.displays] == [{"text/plain"}, {"text/plain", "image/png"}]
