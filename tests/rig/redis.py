"""A real Redis."""

import redis

from rig import install
from rig.process import Server


class Redis(Server):
    def __init__(self, folder):
        super().__init__(folder)
        self.command = [install.redis(), "--bind", "127.0.0.1", "--port", self.port, "--save", ""]
        self.address = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.address, decode_responses=True)

    def stored(self):
        return {key: self.client.get(key) for key in self.client.keys("*:gpu_scaler:*")}

    def forget(self):
        for key in self.stored():
            self.client.delete(key)
