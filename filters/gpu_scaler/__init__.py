"""GPU Scaler's source. `scripts/build` puts it with the estimator into gpu_scaler_function.py."""
