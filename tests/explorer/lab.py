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
def running_notebook(folder, *cells):
    """The page once those cells have been started, and a list that gathers its errors."""
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    cells = list(map(nbformat.v4.new_code_cell, cells))
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), folder / "try.ipynb")
    errors, executable = [], chromium()
    with (
        jupyter_lab(folder) as (address, token),
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable) as browser,
    ):
        page = browser.new_page(viewport={"width": 1400, "height": 1400})
        page.set_default_timeout(1000 * PATIENCE)
        page.on("console", lambda said: said.type == "error" and errors.append(said.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.goto(f"{address}/lab/tree/try.ipynb?token={token}")
        page.wait_for_function(_KERNEL_IS_IDLE)
        command(page, "notebook:run-all-cells")
        yield page, errors


_KERNEL_IS_IDLE = """() => window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel
    ?.status === 'idle' && document.querySelector('.jp-Notebook .jp-Cell')"""


def command(page, name, **arguments):
    page.evaluate("given => { window.jupyterapp.commands.execute(...given) }", [name, arguments])
