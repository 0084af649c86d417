"""The JupyterLab that `servers` starts. It keeps an explorer as its picture, and never outlives its command."""

import os
import signal
import threading
import time
from typing import Any

from jupyter_server.services.contents.largefilemanager import AsyncLargeFileManager
from jupyterlab.labapp import main

from coursekit.publishing.servers import STOP_DEADLINE


class ContentsManager(AsyncLargeFileManager):
    """A panel of sliders lives in its kernel. JupyterLab would prefer a dead one to the picture, and show an error."""

    async def get(self, *arguments: Any, **options: Any) -> Any:
        return _without_panels(await super().get(*arguments, **options))

    async def save(self, model: Any, path: str = "") -> Any:
        return await super().save(_without_panels(model), path)


def _without_panels(model: Any) -> Any:
    if model.get("type") == "notebook" and model.get("content"):
        for cell in model["content"].get("cells", []):
            for output in cell.get("outputs", []):
                if "image/png" in output.get("data", {}):
                    # Spelt out, since importing the figures would cost every seat's server matplotlib's memory.
                    output["data"].pop("application/vnd.jupyter.widget-view+json", None)
    return model


def _stop_when_input_closes() -> None:
    """SIGKILL allows the command no clean-up, but it closes our input. JupyterLab then stops its kernels too."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(STOP_DEADLINE)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_stop_when_input_closes, daemon=True).start()
    main()
