import pytest

from rig.process import free_port


@pytest.fixture(autouse=True)
def no_real_hub(monkeypatch):
    for name in ("GPU_SCALER_REGISTRY", "HF_ENDPOINT"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
