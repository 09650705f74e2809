"""GPU Scaler's source. `scripts/build` joins it with the estimator into gpu_scaler_function.py."""
