"""A JupyterLab of the test's own, and a browser page on one of its notebooks."""

import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import nbformat
from playwright.sync_api import sync_playwright
from report.browser import chromium

PATIENCE = 180  # seconds
_SETTINGS = {
    "ServerApp.ip": "127.0.0.1",
    "ServerApp.port_retries": 0,
    "ServerApp.allow_root": True,
    # Or it would ask the web for news, updates and extensions.
    "LabApp.news_url": "None",
    "LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
    "LabApp.extension_manager": "readonly",
    "LabApp.expose_app_in_browser": True,
}


@contextmanager
def jupyter_lab(folder):
    """Its address and its token. All that it writes stays in `folder`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, token = free.getsockname()[1], secrets.token_hex()
    homes = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | {name: str(folder / ".state" / name) for name in homes}
    settings = _SETTINGS | {"ServerApp.port": port, "IdentityProvider.token": token}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser"]
    command += [f"--{name}={value}" for name, value in settings.items()]
    with (
        (folder / "server.log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            _wait_for(port, server)
            yield f"http://127.0.0.1:{port}", token
        finally:
            server.terminate()


def _wait_for(port, server):
    for _ in range(10 * PATIENCE):
        assert server.poll() is None, "JupyterLab stopped; see server.log"
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise TimeoutError("JupyterLab did not start")


@contextmanager
def open_notebook(folder):
    """A notebook of one empty cell, once its kernel has started."""
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    cells = [nbformat.v4.new_code_cell()]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), folder / "try.ipynb")
    executable = chromium()
    with (
        jupyter_lab(folder) as (address, token),
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable) as browser,
    ):
        page = browser.new_page(viewport={"width": 1400, "height": 1400})
        page.set_default_timeout(1000 * PATIENCE)
        page.clock.install()  # it runs as usual, but a test can skip ahead
        notebook = Notebook(page)
        page.goto(f"{address}/lab/tree/try.ipynb?token={token}")
        page.wait_for_function(_KERNEL_IS_IDLE)
        yield notebook


_PANEL = "window.jupyterapp?.shell.currentWidget"
_KERNEL = f"{_PANEL}?.sessionContext?.session?.kernel"
_KERNEL_IS_IDLE = f"{_KERNEL}?.status === 'idle' && document.querySelector('.jp-Notebook .jp-Cell')"
_EXECUTE = f"""async code => {{
    const reply = await {_KERNEL}.requestExecute({{code, stop_on_error: false}}).done;
    return reply.content;
}}"""
_RUN_CELL = f"""async source => {{
    {_PANEL}.content.model.cells.get(0).sharedModel.setSource(source);
    await window.jupyterapp.commands.execute("notebook:run-all-cells");
}}"""
_RECORD_COMMANDS = """() => {
    const commands = [];
    window.jupyterapp.commands.commandExecuted.connect((_, {id}) => commands.push(id));
    return commands;
}"""


class Notebook:
    """A notebook's `page`, with a list that gathers the page's `errors`."""

    def __init__(self, page):
        self.page = page
        self.errors = []
        page.on("console", lambda said: said.type == "error" and self.errors.append(said.text))
        page.on("pageerror", lambda error: self.errors.append(str(error)))

    def run_cell(self, source):
        """Put this in the notebook's cell and run it, in a new kernel if there is none."""
        self.page.evaluate(
            f"{_PANEL}.sessionContext.session || {_PANEL}.sessionContext.startKernel()"
        )
        self.page.wait_for_function(_KERNEL_IS_IDLE)
        self.page.evaluate(_RUN_CELL, source)

    def execute(self, code):
        """Run code as another cell would, and fail if it does."""
        reply = self.page.evaluate(_EXECUTE, code)
        assert reply["status"] == "ok", "\n".join(reply["traceback"])

    def start(self, code):
        """Start code as another cell would, and do not wait for it."""
        self.page.evaluate(f"code => {{ ({_EXECUTE})(code) }}", code)

    def interrupt(self):
        self.page.evaluate(f"{_KERNEL}.interrupt()")

    @contextmanager
    def connection_lost(self):
        """Lose all that the page sends during the block, as a dead tunnel does, then reconnect."""
        send = self.page.evaluate_handle("() => WebSocket.prototype.send")
        self.page.evaluate("() => { WebSocket.prototype.send = () => {} }")
        try:
            yield
        finally:
            self.page.evaluate("send => { WebSocket.prototype.send = send }", send)
            self.page.evaluate(f"{_KERNEL}.reconnect()")

    def restart(self):
        self.page.evaluate(f"{_PANEL}.sessionContext.restartKernel()")

    def shut_down(self):
        self.page.evaluate(f"{_PANEL}.sessionContext.shutdown()")

    def record_commands(self):
        """Return a function that lists the commands which JupyterLab has run from now on."""
        return self.page.evaluate_handle(_RECORD_COMMANDS).json_value

    def pause(self):
        """Let a second pass on the page's clock, as when a user stops to look."""
        self.page.clock.fast_forward(1000)
