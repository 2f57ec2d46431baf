"""Lets nnU-Net, which has no entry points, find our classes by name.

`tauflow_nnunet.pth` imports this module at every interpreter start, spawned workers included. It does nothing until
nnU-Net's search module is imported, and it imports nothing before then.
"""

import sys

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

SEARCH_MODULE = "nnunetv2.utilities.find_class_by_name"
MODULES = {
    "TauFlowTrainer": "nnunet_plugins.trainers.tauflow_trainers",
    "TauFlowPaperTrainer": "nnunet_plugins.trainers.tauflow_trainers",
    "SMNTrainer": "nnunet_plugins.trainers.smn_trainers",
    "SMNPaperTrainer": "nnunet_plugins.trainers.smn_trainers",
    "TauFlowPlanner": "nnunet_plugins.planner",
    "resample_antialiased": "nnunet_plugins.resampling",
}


def extend_search(module: "Any") -> None:
    """Makes the search look in `MODULES` first. An nnU-Net that has no such search is left as it is."""
    from importlib import import_module

    if (search := getattr(module, "recursive_find_python_class", None)) is None:
        return

    def recursive_find_python_class(folder: str, class_name: str, *args: "Any", **kwargs: "Any") -> "Any":
        if class_name in MODULES:
            return getattr(import_module(MODULES[class_name]), class_name)
        return search(folder, class_name, *args, **kwargs)

    module.recursive_find_python_class = recursive_find_python_class


class ExtendingLoader:
    """The search module's own loader, followed by `extend_search`."""

    def __init__(self, loader: "Any") -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.loader, name)

    def exec_module(self, module: "Any") -> None:
        self.loader.exec_module(module)
        extend_search(module)


class Finder:
    """Passes on every import but that of the search module."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name != SEARCH_MODULE:
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path, target)
        if spec is not None:
            spec.loader = ExtendingLoader(spec.loader)
        return spec


sys.meta_path.insert(0, Finder())
