"""Shortens the imports of the hundreds of processes that the tests start. tests/conftest.py puts it on their path.

As it is imported, transformers reads all of its own source and every installed package's list of files. Here the first
process of a test session does so, and the others read its results.
"""

import gc
import hashlib
import importlib.machinery
import importlib.metadata
import os
import pickle
import sys
from pathlib import Path


def remembered(function):
    def call(*args, **kwargs):
        key = hashlib.sha256(repr((sys.prefix, function.__name__, args, kwargs)).encode()).hexdigest()
        path = Path(os.environ["TEST_IMPORT_CACHE"], key)
        if not path.exists():
            partial = path.with_suffix(f".{os.getpid()}")
            partial.write_bytes(pickle.dumps(function(*args, **kwargs)))
            partial.replace(path)
        return pickle.loads(path.read_bytes())

    return call


class TransformersFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "transformers.utils.import_utils":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_remembering(module):
            stock = importlib.metadata.packages_distributions
            importlib.metadata.packages_distributions = remembered(stock)
            try:
                execute(module)
            finally:
                importlib.metadata.packages_distributions = stock
            module.define_import_structure = remembered(module.define_import_structure)

        spec.loader.exec_module = execute_remembering
        return spec


if "TEST_IMPORT_CACHE" in os.environ:
    sys.meta_path.insert(0, TransformersFinder)
    # Importing torch and transformers would set off about ten full collections, which find nothing.
    gc.set_threshold(*gc.get_threshold()[:2], 200)
