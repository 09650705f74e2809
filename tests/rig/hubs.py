"""Stand-ins for Hugging Face and for Ollama's library, which follow their protocols as far as reading goes."""

from urllib.parse import quote

from aiohttp import web

from rig.scripted import ThreadedServer

PAGE_ENTRIES = 3


class Files(ThreadedServer):
    """Serves a folder, as the hubs' storage does. It counts what it is asked for."""

    def __init__(self, folder):
        super().__init__(web.Application())
        self.folder, self.asked_bytes, self.logins, self.knows_ranges = folder, 0, set(), True
        self.app.router.add_get("/{path:.*}", self._file)

    async def _file(self, request):
        self.logins.add(request.headers.get("Authorization"))
        path = self.folder / request.match_info["path"]
        if self.knows_ranges:
            self.asked_bytes += request.http_range.stop - request.http_range.start if "Range" in request.headers else 0
            return web.FileResponse(path)
        await (response := web.StreamResponse()).prepare(request)
        with path.open("rb") as file:
            while piece := file.read(1 << 16):
                await response.write(piece)
        return response


class Hub(ThreadedServer):
    """A repository is the folder OWNER/REPO, and Ollama's library is a model store in the folder `ollama`."""

    def __init__(self, files, token=None):
        super().__init__(web.Application())
        self._files, self.token = files, token
        self.app.router.add_get("/api/models/{owner}/{repo}/tree/main", self._tree)
        self.app.router.add_get("/{owner}/{repo}/resolve/main/{path:.*}", self._resolve)
        self.app.router.add_get("/v2/{owner}/{repo}/manifests/{tag}", self._manifest)
        self.app.router.add_get("/v2/{owner}/{repo}/blobs/sha256:{digest}", self._blob)

    def _repository(self, request):
        folder = self._files.folder / request.match_info["owner"] / request.match_info["repo"]
        if not folder.is_dir() or (self.token and request.headers.get("Authorization") != f"Bearer {self.token}"):
            raise web.HTTPUnauthorized
        return folder

    async def _tree(self, request):
        folder, start = self._repository(request), int(request.query.get("cursor", 0))
        entries = [
            {
                "type": "directory" if path.is_dir() else "file",
                "path": path.relative_to(folder).as_posix(),
                "size": path.stat().st_size,
            }
            for path in sorted(folder.rglob("*"))
        ]
        following = request.url.update_query(cursor=start + PAGE_ENTRIES)
        links = {"Link": f'<{following}>; rel="next"'} if start + PAGE_ENTRIES < len(entries) else {}
        return web.json_response(entries[start : start + PAGE_ENTRIES], headers=links)

    async def _resolve(self, request):
        path = (self._repository(request) / request.match_info["path"]).relative_to(self._files.folder)
        raise web.HTTPFound(f"{self._files.url}/{quote(path.as_posix())}?signature=secret")

    async def _manifest(self, request):
        return web.FileResponse(
            self._files.folder.joinpath("ollama/manifests/registry.ollama.ai", *request.match_info.values())
        )

    async def _blob(self, request):
        raise web.HTTPTemporaryRedirect(f"{self._files.url}/ollama/blobs/sha256-{request.match_info['digest']}")
