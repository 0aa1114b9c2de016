"""`examples/notebook.ipynb` in a real Jupyter kernel."""

import json

import byway
import nbformat
import pytest
from harness import ROOT, environment, eventually, is_gone, pids
from jupyter_client import KernelManager


class Notebook:
    def __init__(self, manager):
        cells = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4).cells
        self.cells = {cell.metadata.tags[0]: cell.source for cell in cells if "outputs" in cell}
        self.manager = manager
        self.client = manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=120)

    def begin(self, cell):
        return self.client.execute(self.cells.get(cell, cell))

    def finish(self, request):
        """What the cell printed, and the name of what it raised."""
        text = ""
        while True:
            message = self.client.get_iopub_msg(timeout=120)
            content = message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            if content.get("execution_state") == "idle":
                return text
            text += content.get("text", "") + content.get("ename", "")

    def run(self, cell):
        return self.finish(self.begin(cell))

    def address(self):
        return json.loads(self.run("import json; print(json.dumps(cluster.address))"))


@pytest.fixture
def notebook(tmp_path):
    manager = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel(cwd=tmp_path, env=environment(IPYTHONDIR=str(tmp_path)))
    notebook = Notebook(manager)
    yield notebook
    notebook.client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_kernel_starts_is_interrupted_starts_again_and_restarts(notebook):
    before, after = notebook.run("start").splitlines()
    assert (before.count("CpuDevice"), after.count("CpuDevice")) == (1, 4)
    assert notebook.run("model") == "262144.0 (512, 512)\n"
    printed = sorted(notebook.run("print").splitlines())
    assert printed == ["[worker 0] I hold 2 shards", "[worker 1] I hold 2 shards"]

    address = notebook.address()
    request = notebook.begin("interrupt")
    eventually(lambda: byway.status(address)["clients"][0]["queued"] > 20)
    notebook.manager.interrupt_kernel()
    # If the queued work takes over a second, a line about that comes first.
    assert notebook.finish(request).splitlines()[-1] == "KeyboardInterrupt"
    assert notebook.run("go-on").endswith("262144.0 (512, 512)\n")
    assert notebook.run("print(y.block_until_ready().shape)").endswith("(512, 512)\n")

    first = pids(byway.status(address))
    assert notebook.run("start-again") == "3 6\n"
    assert all(map(is_gone, first))

    second = pids(byway.status(notebook.address()))
    notebook.manager.restart_kernel()
    eventually(lambda: all(map(is_gone, second)))
    notebook.client.wait_for_ready(timeout=120)
    assert notebook.run("cluster") == "NameError"
