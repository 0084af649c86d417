"""How the course's JupyterLab reads and saves notebooks: an explorer is kept as its picture.

A panel of sliders lives in its kernel. JupyterLab would prefer a dead one to the picture, and show an error.
"""

from typing import Any

from jupyter_server.services.contents.largefilemanager import AsyncLargeFileManager


class ContentsManager(AsyncLargeFileManager):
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
