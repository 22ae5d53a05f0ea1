"""Looks inside a worker."""


def unload_all(worker):
    if worker.models:
        worker.unload(list(worker.models))
