from tests.simulated_gpu import MODE

# Each folder's tests need the device in that mode, which `make gpu-sim` sets.
collect_ignore = [folder for folder in ("values", "dry") if folder != MODE]
