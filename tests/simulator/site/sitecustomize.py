"""Installs the simulated ops as soon as PyTorch is imported. Python runs this file at start-up."""

import importlib.machinery
import sys


class TorchFinder:
    """An import hook for `torch`, so that a process which never imports it pays nothing."""

    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_install(module):
                execute(module)
                importlib.import_module("simulated_ops").install()

            spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, TorchFinder())
