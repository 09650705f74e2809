"""Programs that take memory on a real NVIDIA card, through CUDA or through OpenGL.

Run as a module, this is such a program: it reads sizes, one to a line, and says whether it now holds that much.
"""

import ctypes
import subprocess
import sys
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p

_EGL_PLATFORM_DEVICE, _EGL_OPENGL_API = 0x313F, 0x30A2
_GL_BUFFER, _GL_R8, _GL_RED, _GL_UNSIGNED_BYTE = 0x8892, 0x8229, 0x1903, 0x1401


class _Cuda:
    def __init__(self):
        self._driver, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
        assert not self._driver.cuInit(0) and not self._driver.cuDevicePrimaryCtxRetain(byref(context), 0)
        assert not self._driver.cuCtxSetCurrent(context)

    def take(self, size):
        return not self._driver.cuMemAlloc_v2(byref(c_void_p()), c_size_t(size))

    def free_bytes(self):
        self._driver.cuMemGetInfo_v2(byref(free := c_size_t()), byref(c_size_t()))
        return free.value


class _OpenGL:
    def __init__(self):
        self._egl = ctypes.CDLL("libEGL.so.1")
        self._egl.eglGetProcAddress.restype = c_void_p
        self._call("eglQueryDevicesEXT", 1, byref(device := c_void_p()), byref(c_int()))
        display = c_void_p(self._call("eglGetPlatformDisplayEXT", _EGL_PLATFORM_DEVICE, device, None, gives=c_void_p))
        assert self._call("eglInitialize", display, None, None) and self._call("eglBindAPI", _EGL_OPENGL_API)
        context = c_void_p(self._call("eglCreateContext", display, None, None, None, gives=c_void_p))
        assert self._call("eglMakeCurrent", display, None, None, context)

    def _call(self, name, *arguments, gives=c_uint):
        return ctypes.CFUNCTYPE(gives)(self._egl.eglGetProcAddress(name.encode()))(*arguments)

    def take(self, size):
        self._call("glGenBuffers", 1, byref(buffer := c_uint()))
        self._call("glBindBuffer", _GL_BUFFER, buffer)
        self._call("glBufferStorage", _GL_BUFFER, c_size_t(size), None, 0)
        # The driver backs a buffer only once it is written to.
        self._call("glClearBufferData", _GL_BUFFER, _GL_R8, _GL_RED, _GL_UNSIGNED_BYTE, None)
        self._call("glFinish")
        return not self._call("glGetError")

    def free_bytes(self):
        return 0


class Program:
    """It only grows. Its memory comes back when it ends."""

    def __init__(self, api="cuda"):
        command = [sys.executable, "-m", __name__, api]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.pid, self.held, self.refusals = self._process.pid, 0, 0
        self.hold(0)

    def hold(self, size):
        """Whether there was room."""
        print(size - self.held, file=self._process.stdin, flush=True)
        was_given, self.free_bytes = map(int, self._process.stdout.readline().split())
        self.held, self.refusals = size if was_given else self.held, self.refusals + (not was_given)
        return bool(was_given)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()


if __name__ == "__main__":
    memory = _Cuda() if sys.argv[1] == "cuda" else _OpenGL()
    for more_bytes in map(int, sys.stdin):
        print(int(not more_bytes or memory.take(more_bytes)), memory.free_bytes(), flush=True)
