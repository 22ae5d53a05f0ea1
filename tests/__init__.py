import os

if os.environ.get("SIMULATED_GPU"):  # here, since it must precede torch in every process, a spawned one too
    from tests.simulated_gpu import install

    install()
